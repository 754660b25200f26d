"""Scaling and shifting outputs to lower their loss."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pstl_lightning.readout.targets import Loss

Score = TypeVar("Score")

_ROUNDS = ((-2, 2, -4, 4, -6, 6), (-0.6, 0.6, -1.2, 1.2), (-0.15, 0.15, -0.3, 0.3), (-0.05, 0.05))
"""The powers of two that are tried around the best factor so far."""
_ROUNDED = torch.tensor(0.5)
"""How far the prior's peak is rounded off, so that weak evidence moves the factor a little."""


def best_factor(
    factors: Sequence[float], scores: Sequence[Score], wins: Callable[[Score, Score], bool]
) -> tuple[float, Score]:
    """Go through the factors in order, and take each whose score ``wins`` over the best so far.

    List the gentlest first, so that it takes a win to leave it.
    """
    best = 0
    for position, score in enumerate(scores):
        if position and wins(score, scores[best]):
            best = position
    return factors[best], scores[best]


def fit_scale(outputs: Tensor, totals: Callable[[Tensor], Tensor], prior: float) -> float:
    """Return the factor on ``outputs`` with the least loss: for logits, 1 / temperature (Guo et al., 2017).

    Args:
        outputs: (samples, outputs), from a model that has not seen the samples.
        totals: From outputs (candidates, samples, outputs) to each candidate's loss, summed over the samples.
        prior: The scale of a Laplace prior on the factor's logarithm.
            Without one, a few samples that are all right ask for the largest factor.
    """
    factor = 1.0
    for powers in _ROUNDS:
        factors = factor * 2 ** torch.tensor([0.0, *powers])
        scores = totals(outputs * factors[:, None, None]) + factors.log().hypot(_ROUNDED) / prior
        factor, _ = best_factor(factors.tolist(), scores.tolist(), operator.lt)
    return factor


def fit_shifts(outputs: Tensor, loss: Loss, reach: Tensor) -> Tensor:
    """Return a shift for each output, within its ``reach``, that lowers the loss; or else zeros."""
    none = torch.zeros_like(reach)
    shifts = narrowed(lambda middle, trials: loss.when_shifted(outputs, middle, trials), none, reach, 10)
    before, after = loss.totals(torch.stack([outputs, outputs + shifts]))
    return shifts if after < before else none


def narrowed(tried: Callable[[Tensor, Tensor], Tensor], middle: Tensor, reach: Tensor, steps: int) -> Tensor:
    """Return the values of least loss within ``reach`` of ``middle``, by a ternary search for each.

    ``tried(middle, trials)`` gives the loss when each value of ``trials`` alone replaces that of ``middle``.
    """
    for _ in range(steps):
        below, above = tried(middle, torch.stack([middle - reach / 4, middle + reach / 4]))
        middle = middle + 3 / 8 * reach * (below - above).nan_to_num(0, 1, -1).sign().to(middle)
        reach = reach * 5 / 8
    return middle
