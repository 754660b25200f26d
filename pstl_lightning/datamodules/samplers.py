"""Samplers that give the same samples after a resume and count each one once under DDP.

Both are ``DistributedSampler`` subclasses, which Lightning leaves in place of its padding one.
"""

from typing import Protocol

from torch import distributed
from torch.utils.data import DistributedSampler

from pstl_lightning.seeding import derive_seed


class AugmentedDataset(Protocol):
    """A data set with another augmentation for each epoch. Number 0 is the plain data."""

    seed: int

    def __len__(self) -> int: ...

    def set_epoch(self, epoch: int) -> None: ...


class TrainingSampler(DistributedSampler[int]):
    """Shuffle by seed and epoch alone, give each rank an equal share, and each epoch a new augmentation."""

    def __init__(self, dataset: AugmentedDataset) -> None:
        spread = distributed.is_available() and distributed.is_initialized()
        ranks = distributed.get_world_size() if spread else 1
        rank = distributed.get_rank() if spread else 0
        seed = derive_seed(dataset.seed, "order")
        super().__init__(range(len(dataset)), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self._augmented = dataset

    def set_epoch(self, epoch: int) -> None:
        """Workers start after this, so they see the new augmentation too."""
        super().set_epoch(epoch)
        self._augmented.set_epoch(epoch + 1)


class EvaluationSampler(DistributedSampler[int]):
    """Give every rank every sample, in order: a metric then needs no padding and no synchronising."""

    def __init__(self, size: int) -> None:
        super().__init__(range(size), 1, 0, shuffle=False)  # type: ignore[arg-type]
