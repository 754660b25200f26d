"""Sharing candidates among processes. Every rank holds all the data and the same weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process's place in the default process group."""

    rank: int = 0
    size: int = 1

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
        distributed.all_reduce(results)
        return results

    def same(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor, where devices might have rounded their way to different ones."""
        if self.size > 1:
            distributed.broadcast(tensor := tensor.contiguous(), 0)
        return tensor

    def agree(self, value: float, device: torch.device) -> bool:
        """Tell whether every rank holds ``value``, within rounding."""
        if self.size == 1:
            return True
        values = self.gather(torch.tensor([value], dtype=torch.float64, device=device), self.size)
        return bool(torch.allclose(values, values[0], rtol=1e-6, atol=1e-3))
