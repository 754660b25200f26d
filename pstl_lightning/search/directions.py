"""The directions in which a layer's inputs vary, which are the only ones in which its weights matter."""

import torch
from torch import Tensor

REACH = 4.0
"""The typical length of an input's coordinates, and so how far a unit of each coefficient moves an output."""
_WHITENING = 0.25
"""Full whitening, at 1, gives rare directions the weight of common ones, and overfits."""
_BLUR = 1.0


def smooth(rows: Tensor, grid: tuple[int, ...] | None) -> Tensor:
    """Blur rows that are flattened feature maps, by a symmetric map: neighbours mean nearly the same."""
    if grid is None:
        return rows
    down, across = (_blur(size).to(rows) for size in grid[1:])
    return (down @ rows.reshape(-1, *grid) @ across).flatten(1)


def _blur(size: int) -> Tensor:
    places = torch.arange(size)
    kernel = torch.exp(-((places[:, None] - places) ** 2) / (2 * _BLUR**2))
    return kernel / kernel.sum(1).max()


def directions(
    rows: Tensor, grid: tuple[int, ...] | None, most: int, whiten: bool, random: torch.Generator
) -> Tensor:
    """Return the leading directions of ``rows`` as columns, by a randomised SVD (Halko et al. 2011)."""
    rows = rows.nan_to_num(0, 0, 0)
    smoothed = smooth(rows, grid)
    count, width = rows.shape
    sketch = torch.randn(count, min(most + 16, count, width), generator=random).to(rows)
    span = torch.linalg.qr(smoothed.T @ sketch).Q
    projected = smoothed @ span
    variances, turns = torch.linalg.eigh((projected.T @ projected).cpu().double())
    spreads, turns = variances.flip(0)[:most].clamp_min(0).sqrt(), turns.flip(1)[:, :most]
    if spreads[0] == 0:
        return rows.new_zeros(width, 1)
    # An eigenvector's sign is arbitrary, and must not depend on rounding.
    turns = turns * torch.sign(torch.linspace(1, 2, len(turns), dtype=turns.dtype) @ turns)
    # Directions in which nothing varies fade out, since rounding alone picks them.
    weights = (spreads + 0.01 * spreads[0]) ** (-_WHITENING * whiten) * (
        spreads / (1e-2 * spreads[0])
    ).clamp_max(1).square()
    basis = smooth((span @ (turns * weights).to(rows)).T, grid).T
    sample = rows[:: max(count // 512, 1)] @ basis
    return basis * (REACH / sample.square().sum(1).mean().sqrt().clamp_min(1e-20))
