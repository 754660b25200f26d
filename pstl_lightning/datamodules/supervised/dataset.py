"""One part of a split as a torch data set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.sets import AnyInputs, SampleSet

Sample = tuple[Any, Tensor | str]
NetworkInputs = Tensor | dict[str, Tensor]


@dataclass
class ByLength:
    """Consecutive samples as batches of like length, which need little padding."""

    batches: list[NetworkInputs]
    places: Tensor
    """(samples,): each one's row in the batches, end to end."""


class SplitDataset(Dataset[Sample], Generic[AnyInputs], ABC):
    """Yield ``(input, target)``, or ``(input, name)`` if ``named``. A subclass implements ``inputs``.

    It knows its targets without reading its inputs, and every rank scores all of it.

    Args:
        samples: The set that it is a part of.
        indices: Which of those it holds.
    """

    batch_length = 8192
    """The most samples times their padded length that a batch of ``Runs`` has."""

    def __init__(self, samples: SampleSet[AnyInputs], indices: Indices) -> None:
        self.samples = samples
        self.indices = indices
        self.classes = list(samples.classes)
        self.named = False
        self.seed = 0
        self.sample_groups: Sequence[int] | None = None
        """In training data, a number per item, which a sample's duplicates and its ``group`` share."""

    @abstractmethod
    def inputs(self, positions: Sequence[int]) -> Sequence[Any]:
        """Return the input of each of these items. Their samples are ``indices[positions]``."""

    def join(self, inputs: Sequence[Any]) -> NetworkInputs:
        """Make a batch of some inputs."""
        batch: NetworkInputs = default_collate(list(inputs))
        return batch

    def lengths(self) -> Indices | None:
        """Return each item's length, if ``join`` pads them to the longest."""
        return None

    def set_epoch(self, epoch: int) -> None:
        """Choose the augmentation, if there is any. Number 0 is the data as it is."""

    @cached_property
    def sample_ids(self) -> Sequence[str]:
        """What ``predict`` calls each item."""
        return [self.samples.inputs.name(index) for index in self.indices]

    @property
    def targets(self) -> Tensor:
        """Every item's target, in order."""
        return self._targets(self.indices)

    @property
    def collate_fn(self) -> Callable[[list[Sample]], Any]:
        """A search takes torch's own function as a sign that nothing is padded."""
        return default_collate if type(self).join is SplitDataset.join else self._collate

    def same_samples(self, other: object) -> bool:
        """Tell whether ``other`` is known to hold these very samples, in this order."""
        return (
            isinstance(other, SplitDataset)
            and self.samples is other.samples
            and np.array_equal(self.indices, other.indices)
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[Sample]:
        positions = [int(position) for position in positions]
        chosen = self.indices[positions]
        answers = map(self.samples.inputs.name, chosen) if self.named else self._targets(chosen)
        return list(zip(self.inputs(positions), answers, strict=True))

    def _collate(self, items: list[Sample]) -> list[Any]:
        inputs, answers = zip(*items, strict=True)
        return [self.join(inputs), default_collate(list(answers))]

    def _targets(self, chosen: Indices) -> Tensor:
        targets = torch.from_numpy(self.samples.labels[chosen])
        return targets.float() if targets.is_floating_point() else targets


class Runs(Dataset[list[Any]]):
    """Yield ``[ByLength inputs, names]`` for each run of consecutive items, which keeps their order."""

    _SAMPLES = 2048

    def __init__(self, dataset: SplitDataset[Any], lengths: Indices) -> None:
        self._dataset = dataset
        self._lengths = lengths

    def __len__(self) -> int:
        return -(-len(self._dataset) // self._SAMPLES)

    def __getitem__(self, index: int) -> list[Any]:
        dataset = self._dataset
        start = range(0, len(dataset), self._SAMPLES)[index]
        run = np.arange(start, min(start + self._SAMPLES, len(dataset)))
        longest_first = np.argsort(-self._lengths[run], kind="stable")
        batches = [dataset.join(dataset.inputs(some)) for some in self._batches(run[longest_first].tolist())]
        names = [dataset.samples.inputs.name(sample) for sample in dataset.indices[run]]
        return [ByLength(batches, torch.from_numpy(longest_first.argsort())), names]

    def _batches(self, longest_first: list[int]) -> Iterator[list[int]]:
        start = 0
        while start < len(longest_first):
            length = max(int(self._lengths[longest_first[start]]), 1)
            size = max(self._dataset.batch_length // length, 1)
            yield longest_first[start : start + size]
            start += size
