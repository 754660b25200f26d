"""Deciding, on held-out data, whether the network takes the weights that the search proposes."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pstl_lightning.search.batches import Batches
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.replay.cache import ReplayCache, by_sample
from pstl_lightning.search.strategy import beats

log = logging.getLogger(__name__)

_SOFTER, _SHARPER = (0.7, 0.5, 0.35), (1.5, 2.5, 4.0)
_SURE, _TELLING = 1.3, 16
"""The standard errors, and the samples, that it takes to tell two proposals apart."""


def held_out(problem: Problem) -> Batches | None:
    """Return the validation data, if there is any that the fitness can score."""
    batches = problem.data.validation()
    try:
        if batches is not None:
            problem.fitness(batches.first)
    except Exception as error:  # a training step can fail on another form of batch in any way
        log.warning("The fitness cannot score validation batches (%r), so training fitness decides.", error)
        return None
    return batches


def _worse_beyond_noise(values: Tensor, others: Tensor) -> bool:
    gaps = (values - others).double()
    return len(gaps) >= _TELLING and bool(gaps.mean() > _SURE * gaps.std() / math.sqrt(len(gaps)))


class AcceptanceTest:
    """Compares proposals with the given weights and with the best so far.

    A small validation set misleads, so a later proposal is preferred unless it is worse than the best beyond
    noise. It must beat the given weights outright.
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
            if _worse_beyond_noise(chosen, other):  # training made it overconfident
                factor, chosen = softer, other
        if not beats(float(chosen.mean()), given) and len(factors) > 1:
            # Confident weights win on a few easy samples by confidence alone, which a factor can match.
            others = zip([*factors, *_SHARPER], [*values, *score(_SHARPER)], strict=True)
            factor, chosen = next(
                ((f, v) for f, v in others if beats(float(v.mean()), given)), (factor, chosen)
            )
        if not beats(float(chosen.mean()), given):
            return None
        worse = (
            _worse_beyond_noise(chosen, best)
            if self._lenient
            else not beats(float(chosen.mean()), float(best.mean()))
        )
        return None if worse and best.isfinite().all() else (scaled(factor), chosen)
