"""Samplers that give the same samples after a resume and count each one once under DDP.

Both are ``DistributedSampler`` subclasses, which Lightning leaves in place of its padding one.
"""

from torch import distributed
from torch.utils.data import DistributedSampler

from pstl_lightning.seeding import derive_seed


class TrainingSampler(DistributedSampler[int]):
    """Shuffle by seed and epoch alone, and give each rank an equal share."""

    def __init__(self, size: int, seed: int) -> None:
        spread = distributed.is_available() and distributed.is_initialized()
        ranks, rank = (distributed.get_world_size(), distributed.get_rank()) if spread else (1, 0)
        super().__init__(range(size), ranks, rank, seed=derive_seed(seed, "order"))  # type: ignore[arg-type]


class EvaluationSampler(DistributedSampler[int]):
    """Give every rank every sample, in order: a metric then needs no padding and no synchronising."""

    def __init__(self, size: int) -> None:
        super().__init__(range(size), 1, 0, shuffle=False)  # type: ignore[arg-type]
