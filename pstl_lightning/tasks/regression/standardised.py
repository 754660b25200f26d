"""Regression for a network whose head gives each number around its median, at unit spread."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pstl_lightning.errors import InputError, listed
from pstl_lightning.readout import Numbers
from pstl_lightning.tasks.regression.metrics import METRICS
from pstl_lightning.tasks.regression.pictures import MOST_PANELS, Doubles, draw_targets
from pstl_lightning.tasks.regression.task import Regression
from pstl_lightning.tasks.task import Answers, stored_numbers


@dataclass(frozen=True)
class _Scales:
    """Where the training samples lie."""

    names: Sequence[str]
    median: Doubles
    span: Doubles
    observed: float

    @property
    def score_span(self) -> Sequence[float]:
        """A lone target is scored in its own units."""
        return [1.0] if len(self.span) == 1 else list(self.span)


class StandardisedRegression(Regression):
    """The task turns the head's outputs into the targets' own units: ``centre + unit * output``.

    An output keeps the centre and unit of the data that it first learnt from, so that its weights mean the
    same on other data. Errors are measured against the latest training data.

    Args:
        metric: ``mae``, or one of ``METRICS``. The loss is the absolute error in any case.
        noun: What tables and pictures call the samples.
    """

    output_name = "values"
    centre: Tensor
    unit: Tensor

    def __init__(self, metric: str = "mae", noun: str = "samples") -> None:
        super().__init__(_Scales([], np.zeros(0), np.ones(0), 1.0), noun)
        self.metric = metric
        self.mode = "min" if metric in ("mae", "rmse") else "max"
        self._units: list[tuple[float, float] | None] = []
        """Each output's centre and unit, or None if it has learnt nothing yet."""
        self.register_buffer("centre", torch.zeros(1), persistent=False)
        self.register_buffer("unit", torch.ones(1), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return self.centre + self.unit * outputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().loss(outputs, _as_table(targets))

    def readout_targets(self, targets: Tensor) -> Numbers:
        """Return the targets as the head gives them."""
        numbers = super().readout_targets(_as_table(targets).to(self.unit.device))
        values = (numbers.values - self.centre) / self.unit
        return replace(numbers, values=values, weights=numbers.weights * self.unit)

    def learn(self, read_targets: Callable[[], Tensor]) -> None:
        targets = _as_table(read_targets())
        numbers = Numbers.of(targets, absolute=True)
        if unseen := [name for name, gaps in zip(self.names, targets.isnan().T, strict=True) if gaps.all()]:
            raise InputError(
                f"No training sample has a number for {listed(unseen, quoted=True)}. Fill some in, raise "
                "train_size, or leave it out of label_column."
            )
        values = targets.double().numpy()
        span = np.nanmax(values, 0) - np.nanmin(values, 0)
        observed = float(np.isfinite(values).sum(1).mean())
        self._set_scales(np.nanmedian(values, 0), np.where(span > 0, span, 1), observed)
        own = zip(numbers.constant().tolist(), numbers.spread.tolist(), strict=True)
        known = self._units or [None] * len(self.names)
        self._set_units([before or now for before, now in zip(known, own, strict=True)])

    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the metrics, each as a mean over the targets, and ``score``, which selects models."""
        scores = super().scores(answers, testing=True)
        if not testing:
            scores = {"mae": scores["mae"]}
        predicted, true = (part.double().numpy() / self.scales.score_span for part in answers[:2])
        pairs = [
            (ours[known], theirs[known])
            for ours, theirs in zip(predicted.T, true.T, strict=True)
            if (known := np.isfinite(theirs)).any()
        ]
        for name, metric in METRICS.items():
            if testing or name == self.metric:
                scores[name] = torch.tensor([metric(*pair) for pair in pairs], dtype=torch.float64).mean()
        headline = scores[self.metric] if self.mode == "max" else -scores[self.metric]
        return scores | {"score": headline.nan_to_num(-math.inf)}

    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        if len(self.names) > MOST_PANELS:
            return super().report(answers, folder)
        predicted, true = (part.double().numpy() for part in answers[:2])
        draw_targets(true, predicted, self.names, self.scales.median, self.noun, folder / "predicted.png")
        return self.write_errors(answers, folder)

    def count_outputs(self, targets: Tensor) -> int:
        return _as_table(targets).shape[1]

    def renumber(self, targets: Tensor, positions: Tensor, count: int) -> Tensor:
        """A target that the network has no output for is not scored."""
        if (positions >= len(self.names)).all():
            raise InputError(
                f"The weights predict {listed(self.names, quoted=True)}, and the data has none of those. "
                "Give the columns the same names."
            )
        renumbered = torch.full((len(targets), count), math.nan)
        renumbered[:, positions] = _as_table(targets)
        return renumbered[:, : len(self.names)]

    def can_keep(self, before: Any) -> bool:
        return isinstance(before, StandardisedRegression) and bool(before._units)

    def keep_outputs(self, rows: Sequence[int | None]) -> None:
        self._set_units([None if row is None else self._units[row] for row in rows])

    def state(self) -> dict[str, list[float]]:
        return {
            "centre": self.centre.tolist(),
            "unit": self.unit.tolist(),
            "median": self.scales.median.tolist(),
            "range": self.scales.span.tolist(),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        centre, unit, median, span = (
            stored_numbers(state, key, len(self.names)) for key in ("centre", "unit", "median", "range")
        )
        self._set_units(list(zip(centre, unit, strict=True)))
        self._set_scales(np.array(median), np.array(span), len(span))

    def _set_scales(self, median: Doubles, span: Doubles, observed: float) -> None:
        self.scales = _Scales(self.names, median, span, observed)
        self.span = self._buffer(span.tolist())

    def _set_units(self, units: list[tuple[float, float] | None]) -> None:
        self._units = units
        self.centre, self.unit = map(self._buffer, zip(*(own or (0.0, 1.0) for own in units), strict=True))

    def _buffer(self, values: Sequence[float]) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(values, dtype=torch.float32, device=self.unit.device)


def _as_table(targets: Tensor) -> Tensor:
    """Other packages' data sets give a lone target as (samples,)."""
    return targets.reshape(len(targets), -1).float()
