"""Shifting outputs to improve a metric of the whole data set, such as macro-F1."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_STRENGTHS = torch.arange(0, 1.6, 0.25)
_STEPS = torch.tensor([0, -0.2, 0.2, -0.5, 0.5, -1, 1])
_MOST_REFINED = 16
"""With more outputs, a shift of its own for each would fit noise."""


def best_shift(outputs: Tensor, gains: Callable[..., Tensor]) -> tuple[Tensor, float, float]:
    """Return a shift for each output, and the gain without and with it.

    A loss favours common classes, and most metrics do not. So it first tries taking away a multiple of the
    log of each class's share (Menon et al., 2021): one number, which little data can tell. It then moves each
    output on its own, if what either half of the samples asks for helps the other half too.

    ``gains(shifts, half)`` gives the metric under each shift, higher being better. ``half`` is 0 or 1 for
    every other sample, and None for all.
    """
    shares = outputs.softmax(1).mean(0).clamp_min(1e-6).log()
    directions = [
        -outputs.sigmoid().mean(0).logit(1e-6),
        *([shares.mean() - shares] * (outputs.shape[1] > 1)),
    ]
    lines = torch.stack([_STRENGTHS[:, None] * direction for direction in reversed(directions)])
    found = gains(lines.flatten(0, 1)).view(len(lines), -1)
    before = float(found[0, 0])
    # The metric is a noisy staircase, so a strength is judged together with its neighbours.
    padded = F.pad(found[None], (1, 1), "replicate")[0]
    smooth = (padded[:, :-2] + 2 * found + padded[:, 2:]).where(found > before, -math.inf)
    shift = lines.flatten(0, 1)[smooth.argmax()]
    if outputs.shape[1] <= _MOST_REFINED:
        sizes = outputs.std(0, correction=0).diag()

        def refined(half: int | None) -> Tensor:
            best = shift
            for size in sizes:
                tried = best + _STEPS[:, None] * size
                best = tried[gains(tried, half).argmax()]
            return best

        def helps(half: int) -> bool:
            plain, other = gains(torch.stack([shift, refined(1 - half)]), half)
            return bool(other > plain + 0.01 * plain.abs())

        if helps(0) and helps(1):
            shift = refined(None)
    return shift, before, float(gains(shift[None])[0])
