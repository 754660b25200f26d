"""Turning noisy slopes into a path: Adam's step, a pull toward the start, and a running average."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.9, 0.99


@dataclass(frozen=True)
class Adam:
    """One layer's coefficients. A step returns a new one, so an abandoned generation leaves no trace."""

    position: Tensor
    average: Tensor
    """Weighted toward the latest quarter of the steps. This is what the search proposes."""
    slope: Tensor
    square: Tensor
    steps: int = 0

    @classmethod
    def at_rest(cls, shape: tuple[int, ...], device: torch.device) -> "Adam":
        """Start from the layer's own weights."""
        zeros = torch.zeros(shape, device=device)
        return cls(zeros, zeros, zeros, zeros)

    def step(self, slope: Tensor, rate: float, unit: float, pull: float) -> "Adam":
        """Move each coefficient by about ``rate * unit``, whatever the scale of the fitness."""
        steps, slope = self.steps + 1, slope.nan_to_num(0, 0, 0)
        mean, square = self.slope.lerp(slope, 1 - _MOMENTUM), self.square.lerp(slope.square(), 1 - _MEMORY)
        size = square.sqrt()
        # The floor keeps coefficients whose slope is rounding alone from taking full steps.
        size = size + 1e-3 * size.mean() + 1e-30
        length = rate * unit * (1 - _MEMORY**steps) ** 0.5 / (1 - _MOMENTUM**steps)
        position = torch.addcdiv(self.position * max(1 - rate * pull, 0), mean, size, value=-length)
        return Adam(position, self.average.lerp(position, 4 / (steps + 3)), mean, square, steps)
