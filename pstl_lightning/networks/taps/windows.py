"""Samples that a network reads in several windows, as it does a long text."""

from typing import NamedTuple

import torch
from torch import Tensor


class Windows(NamedTuple):
    """Which rows belong to each sample. Given to a network as an argument, it tells the taps how to pool."""

    rows: Tensor
    """(samples, most windows)"""
    shares: Tensor
    """(samples, most windows): how much each of those rows counts. A sample's add up to 1."""

    def pool(self, values: Tensor) -> Tensor:
        """Return (samples, channels) for (windows, channels)."""
        return (values[self.rows] * self.shares[..., None].to(values.dtype)).sum(1)

    def in_pairs(self) -> "Windows":
        """Make every two samples one, in which each counts half."""
        rows, shares = (torch.cat(part.unflatten(0, (-1, 2)).unbind(1), 1) for part in self)
        return Windows(rows, shares / 2)
