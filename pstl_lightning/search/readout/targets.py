"""What a foreign fitness asks of each row, found by trying outputs. For a classifier, its label."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.readout import Classes, Labels, Numbers, Targets
from pstl_lightning.readout.calibration import narrowed
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.readout.head_fitness import HeadFitness

_SIZES = F.pad(4.0 ** torch.arange(-7, 15), (1, 0))
"""The outputs that are tried on either side, outward from 0."""
_NARROWINGS = 20
_ROUNDING = 1e-5
"""A smaller change than this share of a value says nothing."""


def find_targets(fitness: HeadFitness, seed: int) -> tuple[Targets, bool]:
    """Return targets for every row, and whether the fitness is their usual loss or they only guide."""
    zeros = torch.zeros(fitness.rows, fitness.outputs)
    if _compete(fitness, torch.randn(zeros.shape, generator=generator(seed, "trial"))):
        (rises,) = _changes(fitness, zeros, torch.ones(1, *zeros.shape))
        if is_loss_of(fitness, classes := _as_cross_entropy(rises), seed):
            return classes, True
        return _classes(rises.amax(1, keepdim=True) - rises), False
    down, up = _changes(fitness, zeros, torch.stack([zeros - 1, zeros + 1]))
    if is_loss_of(fitness, labels := _as_binary_cross_entropy(down, up), seed):
        return labels, True
    descent = _descend(fitness, zeros)
    if not descent.has_bottom.any():
        return Labels((up < down).float(), (up - down).abs()), False
    numbers = _numbers(fitness, descent)
    if is_loss_of(fitness, numbers, seed):
        return numbers, True
    # Under another loss, a sharp bottom does not make a row count for more.
    usual = numbers.weights.where(numbers.weights > 0, torch.nan).nanmedian(0).values.nan_to_num(1)
    return Numbers(numbers.values, usual * descent.matters), False


def is_loss_of(fitness: HeadFitness, targets: Targets, seed: int) -> bool:
    """Tell whether each batch's fitness changes with the outputs as the targets' own loss does."""
    noise = torch.randn(4, *targets.values.shape, generator=generator(seed, "comparison"))
    trials = noise * torch.tensor([0, 0.3, 1, 3])[:, None, None]
    if isinstance(targets, Numbers):
        trials = targets.responses() + targets.spread * trials
    by_sample = fitness.score(trials).split([part.samples for part in fitness.parts], 1)
    theirs = torch.stack([values.sum(1) for values in by_sample])
    ours = torch.stack([values.sum(1) for values in fitness.by_part(targets(trials))])
    scored = theirs[:, 0].isfinite()
    theirs, ours = ((values[:, 1:] - values[:, :1])[scored] for values in (theirs, ours))
    return bool((theirs - ours).norm() < 3e-3 * theirs.norm())


def _compete(fitness: HeadFitness, trial: Tensor) -> bool:
    """Tell whether adding a number to all the outputs changes nothing, as with classes."""
    plain, shifted, other = fitness.score(torch.stack([trial, trial + 1, -trial])).nan_to_num(0, 0, 0)
    return fitness.outputs > 1 and bool((plain - shifted).abs().sum() <= 0.02 * (plain - other).abs().sum())


def _changes(fitness: HeadFitness, outputs: Tensor, trials: Tensor) -> Tensor:
    """Return how the fitness changes when each value of ``trials`` alone replaces its output."""
    values = fitness.when_replaced(outputs, torch.cat([outputs[None], trials]))
    changes = (values[1:] - values[0]).nan_to_num(0, 0, 0)
    return changes.where(changes.abs() > 0.1 * _ROUNDING * values[0].abs(), 0)


def _as_cross_entropy(rises: Tensor) -> Classes:
    """Raising one output from 0 to 1 takes off its class's share, and adds a known part of all shares."""
    count = rises.shape[1]
    of_sum = math.log(1 + (math.e - 1) / count)
    weights = rises.sum(1, keepdim=True) / (count * of_sum - 1)
    return _classes(weights * of_sum - rises)


def _classes(shares: Tensor) -> Classes:
    shares = shares.where(shares > 1e-4 * shares.abs().amax(1, keepdim=True), 0)
    weights = shares.sum(1, keepdim=True)
    return Classes((shares / weights).nan_to_num(), weights.expand_as(shares))


def _as_binary_cross_entropy(down: Tensor, up: Tensor) -> Labels:
    """Solve for the weights of ``softplus(-output)`` and ``softplus(output)`` from the changes at -1, 1."""
    away = math.log((1 + math.e) / 2)
    toward = away - 1
    present = ((away * down - toward * up) / (away**2 - toward**2)).clamp_min(0)
    absent = ((away * up - toward * down) / (away**2 - toward**2)).clamp_min(0)
    return Labels((present / (present + absent)).nan_to_num(), present + absent)


class _Descent(NamedTuple):
    """Where the fitness stops falling as one output leaves 0. Each tensor is (rows, outputs)."""

    rough: Tensor
    matters: Tensor
    endless: Tensor
    """Whether it levels off there and never rises again, as for a label or a count of 0."""

    @property
    def has_bottom(self) -> Tensor:
        """(outputs,): whether most rows ask this output for a number, and not just a direction."""
        return 2 * self.endless.sum(0) < self.matters.sum(0)


def _descend(fitness: HeadFitness, others: Tensor) -> _Descent:
    """Go outward on both sides, and stop at the first floor: rounding spoils the fitness of huge outputs."""
    sizes = torch.stack([_SIZES, -_SIZES])
    values = fitness.when_replaced(others, sizes.view(-1, 1, 1).expand(-1, *others.shape))
    values = values.nan_to_num(torch.inf, torch.inf, torch.inf).unflatten(0, sizes.shape)
    start = values[:, :1]
    gains = (start - values).nan_to_num(0, 0)  # (sides, sizes, rows, outputs)
    here, further, furthest = gains[:, :-2], gains[:, 1:-1], gains[:, 2:]
    has_begun = here > _ROUNDING * start.abs()
    stops = has_begun & (further < (1 + 1e-4) * here)
    stops[:, -1] = has_begun[:, -1]
    first = stops.byte().argmax(1, keepdim=True)
    gain, ahead = (own.gather(1, first)[:, 0] for own in (here, further.minimum(furthest)))
    best, side = gain.max(0, keepdim=True)
    rough = sizes[side, first[:, 0].gather(0, side)]
    endless = (best > 0) & (ahead.gather(0, side) > 0.99 * best)
    matters = (values != start).flatten(0, 1).any(0) & start[0, 0].isfinite()
    return _Descent(rough[0], matters, endless[0])


def _numbers(fitness: HeadFitness, descent: _Descent) -> Numbers:
    """Find each bottom, and weigh it by how sharply the fitness rises around it."""
    values = _bottoms(fitness, descent)
    if fitness.outputs > 1 and not _is_settled(values, descent):
        descent = _descend(fitness, values)
        values = _bottoms(fitness, descent)
    spread = Numbers(values, descent.matters.float()).spread
    below, above = _changes(fitness, values, torch.stack([values - spread, values + spread]))
    weights = (below + above).abs() / (2 * spread**2)
    return Numbers(values, weights.where(descent.matters, 0))


def _is_settled(values: Tensor, descent: _Descent) -> bool:
    """An output in large units hides the gains of one in small units, until it is near its bottom."""
    spread = Numbers(values, descent.matters.float()).spread + values.abs().mean(0)
    return bool(spread.max() < 30 * spread.min()) and bool(descent.rough.any(0).all())


def _bottoms(fitness: HeadFitness, descent: _Descent) -> Tensor:
    """A row that asks for no end gets the furthest value that another asks for, or else a logit of 2."""
    found = descent.matters & ~descent.endless & descent.has_bottom
    rough = descent.rough.where(found, 0)
    reach = (4 * rough.abs()).clamp_min(_SIZES[1]) * found
    values = narrowed(fitness.when_replaced, rough, reach, _NARROWINGS)
    lowest = values.where(found, torch.inf).amin(0).where(descent.has_bottom, -2)
    highest = values.where(found, -torch.inf).amax(0).where(descent.has_bottom, 2)
    furthest = torch.where(descent.rough > 0, highest, lowest)
    return values.where(found, furthest.where(descent.matters, 0))
