"""The outputs that each sample's fitness asks for, found by trying outputs. For a classifier, its label."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Score = Callable[[Tensor], Tensor]
"""From outputs as (candidates, samples, outputs) to their fitness as (candidates, samples)."""
Probe = Callable[[Tensor, Tensor], Tensor]
"""From outputs (samples, outputs) and other values for them (trials, samples, outputs) to the fitness when
each value alone replaces its output, in the shape of those values."""

_SIZES = 4.0 ** torch.arange(-7, 13)
_NARROWINGS = 20


@dataclass(frozen=True)
class Targets:
    """What to regress on."""

    values: Tensor
    """(samples, outputs)"""
    exclusive: bool
    """Whether the outputs compete, as classes do: adding a number to all of them changes nothing."""
    exact: Tensor
    """For each output, whether its values are best values. The others are directions, of unknown scale."""


def find_targets(score: Score, probe: Probe, trial: Tensor) -> tuple[Targets, Tensor]:
    """Return the targets, and which samples have any. ``trial`` is any random outputs."""
    zeros, ones = torch.zeros_like(trial), torch.ones_like(trial)
    plain, shifted, other = score(torch.stack([trial, trial + 1, -trial])).nan_to_num(0, 0, 0)
    no_output = torch.zeros(trial.shape[1], dtype=torch.bool)
    if trial.shape[1] > 1 and (plain - shifted).abs().sum() <= 0.02 * (plain - other).abs().sum():
        gains = _finite(-probe(zeros, ones[None])[0])
        ranges = gains.amax(1) - gains.amin(1)
        usable = ranges > 1e-5 * gains.abs().amax(1)
        return Targets((gains - gains.mean(1, keepdim=True)) / ranges[usable].mean(), True, no_output), usable

    # From zero outward, so that the smallest of equally good values wins.
    grid = torch.cat([torch.zeros(1), torch.stack([_SIZES, -_SIZES], 1).flatten()])
    values = probe(zeros, grid[:, None, None].expand(-1, *trial.shape)).nan_to_num(torch.inf, torch.inf)
    least, best = values.min(0)
    highest = values.where(values.isfinite(), -torch.inf).amax(0)
    known = highest > least
    endless = known & (values[-2:].amin(0) <= least + 1e-5 * least.abs())
    exact = 2 * endless.sum(0) < known.sum(0)
    down, up = probe(zeros, torch.stack([-ones, ones]))
    slopes = (down - up).nan_to_num(0, 0, 0)
    slopes = slopes / (2 * slopes.abs().sum(0) / known.sum(0).clamp_min(1)).clamp_min(1e-30)
    if exact.any():
        rough = grid[best].where(exact, 0)
        width = (4 * rough.abs()).clamp_min(_SIZES[0]) * exact
        slopes = narrowed(probe, rough, width).where(exact, slopes)
    # Where the fitness does not care, as for a missing outcome, ask for the mean.
    mean = (slopes * known).sum(0) / known.sum(0).clamp_min(1)
    return Targets(slopes.where(known, mean), False, exact), known.any(1)


def narrowed(probe: Probe, middle: Tensor, width: Tensor, steps: int = _NARROWINGS) -> Tensor:
    """Return the values of least fitness within ``width`` of ``middle``, by ternary search."""
    for _ in range(steps):
        below, above = probe(middle, torch.stack([middle - width / 4, middle + width / 4]))
        middle = middle + 3 / 8 * width * (below - above).nan_to_num(0, 1, -1).sign().to(middle)
        width = width * 5 / 8
    return middle


def _finite(gains: Tensor) -> Tensor:
    return gains.where(gains.isfinite().all(1, keepdim=True), 0)
