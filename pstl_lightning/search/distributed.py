"""Sharing work among processes. Every rank holds all the data and the same weights."""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

Share = TypeVar("Share")


@dataclass(frozen=True)
class Ranks:
    """This process's place in the default process group."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    """Where tensors must be to travel."""

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that speaks to the user."""
        return self.rank == 0

    def summed(self, tensor: Tensor) -> Tensor:
        """Add up the ranks' tensors. That is exact where only one of them is not zero."""
        if self.size == 1:
            return tensor
        distributed.all_reduce(moved := tensor.to(self.device).contiguous())
        return moved.to(tensor.device)

    def share(self, count: int) -> slice:
        """Return the part of ``count`` candidates that this rank scores. It may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, mine: Tensor, count: int) -> Tensor:
        """Return the results of all ``count`` candidates, given those of this rank's share."""
        if self.size == 1:
            return mine
        # Adding zeros is exact, and unlike all_gather it allows uneven shares on every backend.
        results = mine.new_zeros(count, *mine.shape[1:])
        results[self.share(count)] = mine
        return self.summed(results)

    def collect(self, mine: Share) -> list[Share]:
        """Return what each rank gave."""
        shares = [mine] * self.size
        if self.size > 1:
            distributed.all_gather_object(shares, mine)
        return shares

    def joined(self, mine: list[Share]) -> list[Share]:
        """Return the ranks' lists, end to end."""
        return [item for share in self.collect(mine) for item in share]

    def same(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor, where devices might have rounded their way to different ones."""
        if self.size > 1:
            distributed.broadcast(moved := tensor.to(self.device).contiguous(), 0)
            return moved.to(tensor.device)
        return tensor

    def agree(self, value: float) -> bool:
        """Tell whether every rank holds ``value``, within rounding."""
        values = self.collect(value)
        return all(math.isclose(own, values[0], rel_tol=1e-6, abs_tol=1e-3) for own in values)
