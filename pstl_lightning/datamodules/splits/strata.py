"""What stands in for classes in a stratified split of several labels a sample, or of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.splits.samples import Indices

_MOST_RANGES = 10


def strata_of(labels: NDArray[Any], most: int) -> Indices:
    """Return each sample's stratum: its class, its rarest label, or the range that its number lies in.

    Args:
        labels: (samples,) classes, or (samples, columns) of booleans or of numbers. Of several numbers, the
            one that is missing least often counts.
        most: How many strata the training samples have room for. Classes are never merged.
    """
    if labels.ndim == 1:
        return labels
    if labels.dtype != bool:
        return _ranges(labels[:, np.isfinite(labels).sum(0).argmax()], min(most, _MOST_RANGES))
    rarest_first = labels[:, labels.sum(0).argsort(kind="stable")]
    rarest = np.pad(rarest_first, ((0, 0), (0, 1)), constant_values=True).argmax(1)
    return rarest if 2 <= len(np.unique(rarest)) <= most else _ranges(rarest, most)


def _ranges(values: NDArray[Any], count: int) -> Indices:
    """Cut the sorted values into equal runs, two at least."""
    return values.argsort(kind="stable").argsort() * max(count, 2) // len(values)
