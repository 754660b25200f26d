"""The thesis's four mutations (section 3.4.1), as small records that any rank can apply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pstl_lightning.search.randomness import generator

Draws = Literal["mutation", "weight"]
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
}


@dataclass(frozen=True)
class Mutation:
    """Combines a layer, or one filter of it, with values drawn uniformly from 0 to 1."""

    tensor: str
    filter: int | None
    """An index along the tensor's first axis, or None for the whole layer."""
    operation: str
    seed: int
    draws: Draws = "mutation"

    @classmethod
    def draw(cls, filters: Mapping[str, int], random: np.random.Generator, draws: Draws) -> "Mutation":
        """Draw a layer uniformly, then all of it or one of its ``filters`` with equal chance."""
        tensor = list(filters)[random.integers(len(filters))]
        chosen = int(random.integers(filters[tensor])) if random.random() < 0.5 and filters[tensor] else None
        return cls(tensor, chosen, list(OPERATIONS)[random.integers(4)], int(random.integers(2**32)), draws)

    @cached_property
    def scalar(self) -> float:
        """The one value of a mutation that draws one."""
        return 1 - np.random.default_rng(self.seed).random()

    def apply(self, weights: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return a mutated copy of the layer's weights."""
        mutated = weights.detach().clone()
        part = mutated if self.filter is None else mutated[self.filter]
        values: Tensor | float = self.scalar
        if self.draws == "weight":
            values = 1 - torch.rand(part.shape, generator=generator(self.seed))
            values = values.to(part.device, part.dtype, non_blocking=True)
        OPERATIONS[self.operation](part, values, out=part)
        return mutated if mask is None else mutated.copy_(torch.where(mask, mutated, weights))

    def __str__(self) -> str:
        part = self.tensor if self.filter is None else f"{self.tensor}[{self.filter}]"
        return f"{part}: {self.operation} {'per weight' if self.draws == 'weight' else f'{self.scalar:.3g}'}"
