"""Choosing between the best fit, the constant answer and the given weights, and saying why."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pstl_lightning.readout import Fit, Ranking
from pstl_lightning.readout.evidence import worse_beyond_noise
from pstl_lightning.search.readout.foreign_loss import placed
from pstl_lightning.search.readout.single_pass import Seen
from pstl_lightning.search.strategy import beats

_TELLING = 16
"""The samples that it takes to overrule the constant answer, or for it to overrule a fit."""
_VERY_SURE = 2.5
_METHODS = {
    "ridge": "ridge regression",
    "logistic": "logistic regression",
    "direct": "a direct fit of the loss",
}


@dataclass(frozen=True)
class Verdict:
    """The fit to use, or None to keep the given weights, with the fitness that the network then has."""

    fit: Fit | None
    fitness: float
    val_fitness: float | None
    note: str


@dataclass(frozen=True)
class _Scores:
    """Each sample's fitness under one answer. For a fit, the training samples' is cross-validated."""

    training: Tensor
    validation: Tensor

    @property
    def pooled(self) -> Tensor:
        return torch.cat([self.training, self.validation])


class _Scorer:
    """Scores the samples that have a fitness under the constant answer."""

    def __init__(self, ranking: Ranking, kept: Tensor, training: Seen, validation: Seen | None) -> None:
        self._ranking = ranking
        self._kept = kept
        self._training = training
        self._validation = validation
        self._in_training = _is_scored(training, self._on_training(ranking.constant.fitted))
        self._in_validation = _is_scored(validation, self._on_validation(ranking.constant))

    def of(self, fit: Fit) -> _Scores:
        blind = self._ranking.constant.cross_validated
        outputs = fit.cross_validated.where(self._ranking.judges[:, None], blind)
        return _Scores(
            self._on_training(outputs)[self._in_training], self._on_validation(fit)[self._in_validation]
        )

    def of_given(self) -> _Scores:
        validation = self._validation.values if self._validation else torch.zeros(0)
        return _Scores(self._training.values[self._in_training], validation[self._in_validation])

    def fitness(self, fit: Fit) -> float:
        """Return that of the training samples once the fit has learnt them."""
        return float(self._on_training(fit.fitted)[self._in_training].mean())

    def _on_training(self, outputs: Tensor) -> Tensor:
        return self._training.fitness.score(placed(outputs, self._kept)[None])[0]

    def _on_validation(self, fit: Fit) -> Tensor:
        if (seen := self._validation) is None:
            return torch.zeros(0)
        return seen.fitness.score(fit.predict(seen.features, seen.given)[None])[0]


def judge(ranking: Ranking, kept: Tensor, training: Seen, validation: Seen | None) -> Verdict:
    """Cross-validation decides, and validation data overrules it where it is clear."""
    scorer = _Scorer(ranking, kept, training, validation)
    constant = scorer.of(ranking.constant)
    given = scorer.of_given()
    fit, scores = _best_fit(ranking, scorer, constant)
    if not _knows_the_task(given, constant, scorer.fitness(ranking.default)):
        keeps_given = False
    elif worse_beyond_noise(scores.validation, given.validation):
        keeps_given = True
    elif worse_beyond_noise(given.validation, scores.validation):
        keeps_given = False
    else:
        # The given weights may have trained on these very samples, so a tie keeps them.
        keeps_given = not beats(float(scores.pooled.mean()), float(given.pooled.mean()))
    if keeps_given:
        note = "No fit beat the given weights, so they were kept."
        return Verdict(None, float(given.training.mean()), _mean(given.validation), note)
    return Verdict(
        fit, scorer.fitness(fit), _mean(scores.validation), _describe(ranking, fit, scores, constant)
    )


def _best_fit(ranking: Ranking, scorer: _Scorer, constant: _Scores) -> tuple[Fit, _Scores]:
    fit, scores = ranking.best, scorer.of(ranking.best)
    if fit.trust:
        # Leaving a sample out does not undo that the given weights may have learnt it.
        wary = next(own for own in ranking.fits if not own.trust)
        if (other := scorer.of(wary)).validation.mean() < scores.validation.mean():
            fit, scores = wary, other
    rival = ranking.default if fit is ranking.constant else ranking.constant
    other = constant if rival is ranking.constant else scorer.of(rival)
    if worse_beyond_noise(scores.validation, other.validation, _TELLING, _VERY_SURE):
        return rival, other
    return fit, scores


def _knows_the_task(given: _Scores, constant: _Scores, fitted: float) -> bool:
    """On a few samples an untrained head may beat the constant by luck, but not come half way to a fit."""
    half_way = (float(constant.training.mean()) + fitted) / 2
    is_near = beats(float(given.training.mean()), min(half_way, float(constant.training.mean())))
    # The constant answer does badly on a class that only validation has, which any head would gain by.
    worst = float(max(constant.training.tolist(), default=torch.inf))
    pairs = ((constant.pooled, given.pooled), (constant.validation, given.validation))
    return is_near or any(worse_beyond_noise(blind.clamp_max(worst), own, _TELLING) for blind, own in pairs)


def _describe(ranking: Ranking, fit: Fit, scores: _Scores, constant: _Scores) -> str:
    if fit is ranking.constant:
        return (
            "No fit beat the best constant answer, so the network now gives about that answer for "
            "every sample. Check the labels, or try more of them or another network."
        )
    if fit is ranking.default:
        why = (
            "Validation data overruled cross-validation"
            if ranking.judges.any()
            else "Cross-validation needs two samples or groups of a class"
        )
        return f"{why}, so the search gave the last layer its plainest fit, which is not calibrated."
    layers = "every layer" if fit.tapped else "the last layer alone"
    loss = scores.training.mean()
    note = f"The search chose {_METHODS[fit.method]} on {layers}. Its cross-validated loss is {loss:.3g}"
    if worse_beyond_noise(constant.pooled, scores.pooled):
        return f"{note}."
    return f"{note}, which is within noise of the best constant answer's {constant.training.mean():.3g}."


def _is_scored(seen: Seen | None, values: Tensor) -> Tensor:
    has_rows = torch.zeros_like(values, dtype=torch.bool)
    if seen is not None:
        has_rows[seen.fitness.sample_of_row] = True
    return has_rows & values.isfinite()


def _mean(values: Tensor) -> float | None:
    return float(values.mean()) if len(values) else None
