"""Samplers that give the same samples after a resume and count each one once under DDP.

Both are ``DistributedSampler`` subclasses, which Lightning leaves in place of its padding one.
"""

from typing import Protocol

from torch import distributed
from torch.utils.data import DistributedSampler

from pstl_lightning.seeding import derive_seed


class Copies(Protocol):
    """A data set with a differently augmented copy for each epoch. Copy 0 is the plain data."""

    seed: int

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...


class TrainingSampler(DistributedSampler[int]):
    """Shuffle by seed and epoch alone, give each rank an equal share, and show each epoch a new copy."""

    def __init__(self, copies: Copies) -> None:
        spread = distributed.is_available() and distributed.is_initialized()
        ranks, rank = (distributed.get_world_size(), distributed.get_rank()) if spread else (1, 0)
        seed = derive_seed(copies.seed, "order")
        super().__init__(range(len(copies)), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self.copies = copies

    def set_epoch(self, epoch: int) -> None:
        """Workers start after this, so they see the new copy too."""
        super().set_epoch(epoch)
        self.copies.set_epoch(epoch + 1)


class EvaluationSampler(DistributedSampler[int]):
    """Give every rank every sample, in order: a metric then needs no padding and no synchronising."""

    def __init__(self, size: int) -> None:
        super().__init__(range(size), 1, 0, shuffle=False)  # type: ignore[arg-type]
