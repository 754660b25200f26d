"""What a readout is a linear function of: named blocks of columns, and the sample and group of each row."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """The columns that come from one layer."""

    name: str
    width: int
    final: bool = True
    """Whether they are the network's last features."""


@dataclass(frozen=True)
class Features:
    """A table with a row for each sample, and then as many again for each augmented copy of the samples."""

    values: Tensor
    """(copies x samples, columns)"""
    blocks: list[Block]
    """In the order of the layers, with the final ones last."""
    groups: Tensor
    """(samples,): samples with the same number are left out together, with all their copies."""
    given: Tensor | None = None
    """The outputs of a model that may already know the task, as (copies x samples, outputs)."""

    @classmethod
    def of(cls, values: Tensor, groups: Tensor | None = None, given: Tensor | None = None) -> "Features":
        """Return one block. Without ``groups``, each row is a sample of its own."""
        groups = torch.arange(len(values)) if groups is None else groups
        return cls(values, [Block("features", values.shape[1])], groups, given)

    @property
    def samples(self) -> int:
        return len(self.groups)

    @property
    def copies(self) -> int:
        """How many rows each sample has, the unaugmented one included."""
        return len(self.values) // self.samples

    def of_samples(self, kept: Tensor) -> "Features":
        """Return the rows of the samples that the mask ``kept`` marks."""
        if kept.all():
            return self
        rows = kept.repeat(self.copies)
        given = None if self.given is None else self.given[rows]
        return Features(self.values[rows], self.blocks, self.groups[kept], given)

    def unaugmented(self) -> "Features":
        """Return the samples' own rows, in memory of their own."""
        given = None if self.given is None else self.given[: self.samples]
        return replace(self, values=self.values[: self.samples].clone(), given=given)
