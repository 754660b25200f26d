"""What a splitter is given, and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Samples:
    """Samples to split. Messages call them by ``origin``, such as a file, and by the plural ``noun``."""

    origin: str
    noun: str
    groups: Indices
    """(samples,): a number that those which must stay together share."""

    def __len__(self) -> int:
        return len(self.groups)


@dataclass(frozen=True)
class ClassifiedSamples(Samples):
    labels: Indices
    """(samples,): each one's class, counted from 0."""


class Split(NamedTuple):
    """Indices of samples. ``test`` and ``full_test`` index the test set, if that is one of its own."""

    train: Indices
    val: Indices
    test: Indices
    full_test: Indices
    """All that are held out, of which ``test`` is a part."""
