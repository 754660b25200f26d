"""Deciding, on held-out data, whether the network takes the weights that the search proposes."""

import math
from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.search.batches import Batches, form_of
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.replay.cache import ReplayCache, by_sample
from pstl_lightning.search.strategy import beats

_SOFTER = (0.7, 0.5, 0.35)
_SURE, _TELLING = 1.3, 16
"""The standard errors, and the samples, that it takes to tell two proposals apart."""
_SURE_OF_FEW = 2.5


def held_out(problem: Problem, needed: bool = True) -> Batches | None:
    """Return the validation data, if there is any.

    If the fitness cannot score it and some is ``needed``, every fifth training batch takes its place.
    """
    batches, train = problem.data.validation(), problem.train
    if batches is None or (not needed and form_of(batches.first) == form_of(train.first)):
        return batches
    try:
        if problem.leave_out_unscored(batches, leading=not needed) or not needed:
            return batches
        failure = "none has a finite fitness"
    except Exception as error:  # a training step can fail on another form of batch in any way
        failure = f"{type(error).__name__}: {cause_of(error)}"
    cause = f"The fitness cannot score validation batches ({failure})"
    if not needed:
        problem.note(f"{cause}, so leave-one-out evidence alone decides.")
        return None
    if train.count == 1:
        if not problem.fitness(train.first).isfinite().all():
            return None
        raise InputError(
            f"{cause}, and they decide what the search keeps. Give them the training batches' form, or give "
            "ParameterSearch a fitness= that takes both."
        )
    spared, batches = set(list(train.sizes)[1::5]), copy(train)
    batches.leave_out(train.sizes.keys() - spared)
    train.leave_out(spared)
    problem.note(f"{cause}, so {batches.samples} training samples validate in their place.")
    return batches


def worse_beyond_noise(values: Tensor, others: Tensor, least: int = 2, sure: float = _SURE) -> bool:
    """Tell whether ``least`` or more samples show, pair by pair, that ``values`` are higher."""
    gaps = (values - others).double()
    return len(gaps) >= least and bool(gaps.mean() > sure * gaps.std() / math.sqrt(len(gaps)))


class AcceptanceTest:
    """Compares proposals with the given weights and with the best so far.

    A small validation set misleads, so a later proposal is preferred unless it is worse than the best beyond
    noise. It must beat the given weights outright, unless the samples are too few to show that.
    """

    def __init__(
        self, problem: Problem, fitness: Fitness, batches: Batches, names: Sequence[str], lenient: bool
    ) -> None:
        self._problem, self._batches, self._lenient = problem, batches, lenient
        self._fitness, self._replays = fitness, ReplayCache(problem, fitness, names)

    def whole(self) -> Tensor:
        """Return each sample's fitness under the network's weights, whichever they are."""
        values = torch.cat([by_sample(self._fitness(batch), batch) for batch in self._batches])
        return self._problem.ranks.same(values).cpu()

    def choose(
        self, weights: dict[str, Tensor], output: Sequence[str], given: float, best: Tensor
    ) -> tuple[dict[str, Tensor], Tensor] | None:
        """Return the proposal, perhaps with its ``output`` parameters scaled, and its values; or None."""

        def scaled(factor: float) -> dict[str, Tensor]:
            return weights | {name: weights[name] * factor for name in output}

        def score(factors: Sequence[float]) -> list[Tensor]:
            found = self._replays.per_candidate(
                self._batches, lambda index: scaled(factors[index]), len(factors)
            )
            return list(found.cpu())

        factors = [1.0, *_SOFTER] if output and self._lenient else [1.0]
        values, factor, best = score(factors), 1.0, best.cpu()
        chosen = values[0]
        for softer, other in zip(factors[1:], values[1:], strict=True):
            if worse_beyond_noise(chosen, other, _TELLING):  # training made it overconfident
                factor, chosen = softer, other
        if not beats(float(chosen.mean()), given):
            # Confident weights win on a handful of easy samples by confidence alone.
            few = self._lenient and len(chosen) < _TELLING and bool(chosen.isfinite().all())
            if not few or worse_beyond_noise(chosen, best, sure=_SURE_OF_FEW):
                return None
        worse = (
            worse_beyond_noise(chosen, best, _TELLING)
            if self._lenient
            else not beats(float(chosen.mean()), float(best.mean()))
        )
        return None if worse and best.isfinite().all() else (scaled(factor), chosen)
