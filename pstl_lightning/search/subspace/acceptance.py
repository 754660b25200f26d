"""Deciding, on validation data, whether the network takes the weights that the search proposes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pstl_lightning.readout.calibration import best_factor
from pstl_lightning.readout.evidence import worse_beyond_noise
from pstl_lightning.search.batches import Batches
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.replay.cache import ReplayCache, by_sample
from pstl_lightning.search.strategy import beats

_SOFTER = (0.7, 0.5, 0.35)
_TELLING = 16
"""The samples that it takes to tell two proposals apart."""
_SURE_OF_FEW = 2.5
"""The standard errors that it takes with fewer."""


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

        factors = [1.0, *_SOFTER] if output and self._lenient else [1.0]
        values = self._replays.per_candidate(self._batches, lambda at: scaled(factors[at]), len(factors))
        # Training may have made it overconfident.
        factor, chosen = best_factor(
            factors, list(values.cpu()), lambda softer, held: worse_beyond_noise(held, softer, _TELLING)
        )
        best = best.cpu()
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
