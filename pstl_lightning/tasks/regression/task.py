"""The task of predicting numbers, by mean absolute error."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pstl_lightning.files import write_csv
from pstl_lightning.readout import Numbers
from pstl_lightning.tasks.regression.pictures import Doubles, draw_errors
from pstl_lightning.tasks.task import Answers, Task


class OutcomeScales(Protocol):
    """Where the training samples lie: per outcome, and in its own units."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def median(self) -> Doubles: ...

    @property
    def span(self) -> Doubles:
        """The range that is the unit of the loss and of a validation."""

    @property
    def score_span(self) -> Sequence[float]:
        """The range that is the unit of a test."""

    @property
    def observed(self) -> float:
        """The mean number of outcomes that a sample has."""


class Regression(Task):
    """Outputs and targets are (samples, outcomes) in the outcomes' own units. A missing target is NaN.

    The headline is the mean absolute error over the observed targets, each as a share of its outcome's range.
    """

    kind = "regression"
    metric = "mae"
    mode = "min"
    span: Tensor

    def __init__(self, scales: OutcomeScales, noun: str = "samples") -> None:
        super().__init__(scales.names, noun)
        self.scales = scales
        self.register_buffer("span", torch.tensor(scales.span, dtype=torch.float32), persistent=False)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's share of the headline, to which a missing target adds nothing."""
        errors = (outputs - targets.nan_to_num()).abs() * ~targets.isnan()
        return (errors / self.span).sum(1) / self.scales.observed

    def readout_targets(self, targets: Tensor) -> Numbers:
        return Numbers.of(targets, 1 / (self.span * self.scales.observed), absolute=True)

    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the headline and, in a test, each outcome's error in its own units as ``mae/NAME``."""
        predicted, true = _doubles(answers)
        span = self.scales.score_span if testing else self.scales.span
        scores = {"mae": (np.abs(predicted - true) / span)[~np.isnan(true)].mean()}
        if testing:
            scores |= {f"mae/{name}": error for name, error in self._errors(predicted, true).items()}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in scores.items()}

    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Draw ``predicted.png``, beside what ``write_errors`` writes and returns."""
        predicted, true = _doubles(answers)
        median = self.scales.median
        span = self.scales.span
        draw_errors(
            # Around each median, or the differences between outcomes would pass for skill.
            (true - median) / span,
            (predicted - median) / span,
            self._errors(predicted, true),
            self._errors(median, true),
            self.noun,
            folder / "predicted.png",
        )
        return self.write_errors(answers, folder)

    def write_errors(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Write ``outcome_errors.csv``, and return each outcome's error in its own units."""
        predicted, true = _doubles(answers)
        errors = self._errors(predicted, true)
        counts = np.isfinite(true).sum(0)
        spans = np.array(self.scales.score_span)[counts > 0]
        table = {
            "outcome": list(errors),
            self.noun: counts[counts > 0].tolist(),
            "mae": list(errors.values()),
            "median_mae": list(self._errors(self.scales.median, true).values()),
            "scaled_mae": (list(errors.values()) / spans).tolist(),
        }
        write_csv(folder / "outcome_errors.csv", table)
        return {"outcome_mae": errors}

    def columns(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return each outcome by its name, with the digits that single precision has. NaN becomes None."""
        return {
            name: [None if math.isnan(value) else float(f"{value:.7g}") for value in column]
            for name, column in zip(self.names, outputs.T.tolist(), strict=True)
        }

    def _errors(self, predicted: Doubles, true: Doubles) -> dict[str, float]:
        """Return the mean absolute error of each outcome that some sample has."""
        outcomes = zip(self.names, np.abs(predicted - true).T, ~np.isnan(true).T, strict=True)
        return {name: float(errors[observed].mean()) for name, errors, observed in outcomes if observed.any()}


def _doubles(answers: Answers) -> tuple[Doubles, Doubles]:
    return answers.outputs.double().numpy(), answers.targets.double().numpy()
