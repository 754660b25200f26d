"""The task of giving each sample any number of labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import classification

from pstl_lightning.files import write_csv
from pstl_lightning.readout import Labels
from pstl_lightning.readout.calibration import fit_scale
from pstl_lightning.readout.thresholds import fit_thresholds
from pstl_lightning.tasks.multiclass.metrics import CALIBRATION_BINS, selection_score
from pstl_lightning.tasks.multiclass.pictures import draw_reliability
from pstl_lightning.tasks.multilabel.metrics import COUNTING, METRICS, RANKING, f1_by_label, micro_f1
from pstl_lightning.tasks.multilabel.pictures import draw_labels
from pstl_lightning.tasks.task import Answers, Task, stored_numbers, with_columns

_SCALE_PRIOR = 0.5
_EVEN_ODDS = 0.5


class Multilabel(Task):
    """Outputs are (samples, labels) logits, and targets of that shape are 1 where a sample has a label.

    A label is given where its probability passes its threshold. One that has no output counts as missed.

    Args:
        metric: One of ``METRICS``.
        class_weights: ``balanced`` makes the samples with a label count as much as those without it.
        noun: What tables and pictures call the samples.
    """

    kind = "multilabel"
    mode = "max"

    def __init__(
        self, metric: str = "micro_f1", class_weights: str | None = None, noun: str = "samples"
    ) -> None:
        super().__init__([], noun)
        self.metric = metric
        self.balanced = class_weights == "balanced"
        self._thresholds: list[float] = []
        self._log_odds: Tensor | None = None

    @property
    def thresholds(self) -> Tensor:
        """(labels,): a half, until ``decide`` has seen some answers."""
        return torch.tensor(self._thresholds or [_EVEN_ODDS] * len(self.names), dtype=torch.float64)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's binary cross-entropy, summed over the labels."""
        targets = targets.float()
        errors = F.binary_cross_entropy_with_logits(outputs.float(), targets, reduction="none")
        return (errors * self._weights_of(targets)).sum(1)

    def readout_targets(self, targets: Tensor) -> Labels:
        targets = targets.float()
        return Labels(targets, self._weights_of(targets))

    def learn(self, read_targets: Callable[[], Tensor]) -> None:
        targets = read_targets().float()
        present = targets.sum(0)
        counts = torch.stack([len(targets) - present, present]).clamp_min(1)
        self._log_odds = None if self.balanced else (counts[1] / counts[0]).log()
        if self.balanced:
            self.weights = len(targets) / (2 * counts)  # (absent and present, labels)

    def starting_outputs(self) -> Tensor | None:
        return self._log_odds

    def calibration(self, answers: Answers) -> float:
        logits, truth = _with_outputs(answers)
        usable = logits.isfinite().all(1)
        targets = truth[usable].float()
        return fit_scale(logits[usable], Labels(targets, torch.ones_like(targets)).totals, _SCALE_PRIOR)

    def decide(self, answers: Answers) -> None:
        self._thresholds = [round(value, 6) for value in self._best_thresholds(answers).tolist()]

    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the metrics, the mean ``loss``, and ``score``, which selects models.

        That is the headline at its best thresholds, since a model gets its own only once it is selected.
        """
        chances, truth = _chances(answers), answers.targets
        wanted = METRICS if testing else dict.fromkeys(["micro_f1", self.metric])
        scores = {name: self._measure(name, answers, self.thresholds) for name in wanted}
        logits, known = _with_outputs(answers)
        errors = F.binary_cross_entropy_with_logits(logits, known.float(), reduction="none")
        scores["loss"] = errors.sum(1).nan_to_num(torch.inf, torch.inf).mean()
        if not testing:
            best = self._measure(self.metric, answers, self._best_thresholds(answers))
            brier = (chances - truth.double()).square().mean().float()
            scores["score"] = selection_score(best, brier, len(truth))
        return scores

    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Write ``labels.csv``, ``labels.png`` and ``reliability.png``, and return the calibration error."""
        chances, truth = _chances(answers), answers.targets
        predicted = _predicted(answers, self.thresholds)
        hits = (predicted & truth).sum(0)
        shares = {
            "precision": hits / predicted.sum(0),
            "recall": hits / truth.sum(0),
            "f1": f1_by_label(predicted, truth),
        }
        thresholds = F.pad(self.thresholds, (0, truth.shape[1] - len(self.names)), value=torch.nan)
        table = {
            "label": answers.names,
            self.noun: truth.sum(0).tolist(),
            "predicted": predicted.sum(0).tolist(),
        }
        rounded = {name: _cells(values) for name, values in (shares | {"threshold": thresholds}).items()}
        write_csv(folder / "labels.csv", table | rounded)
        title = f"Micro-F1 {micro_f1(predicted, truth):.3f} on {len(truth):,} held-out {self.noun}"
        drawn = {name: values.numpy() for name, values in shares.items()}
        draw_labels(answers.names, truth.sum(0).numpy(), drawn, title, folder / "labels.png")

        confidence, present = chances.flatten().float(), truth.flatten()
        error = float(classification.binary_calibration_error(confidence, present, CALIBRATION_BINS))
        draw_reliability(
            confidence.numpy(), present.numpy(), error, "answers", folder / "reliability.png", of_labels=True
        )
        return {"ece": error}

    def columns(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return ``labels``, joined by ``;``, and each label's probability under its name."""
        chances = outputs.cpu().double().sigmoid()
        given = (chances > self.thresholds).tolist()
        labels = [";".join(name for name, has in zip(self.names, row, strict=True) if has) for row in given]
        return with_columns({"labels": labels}, dict(zip(self.names, map(_cells, chances.T), strict=True)))

    def renumber(self, targets: Tensor, positions: Tensor, count: int) -> Tensor:
        """Data with one class a sample serves too."""
        marks = F.one_hot(targets, len(positions)) if targets.ndim == 1 else targets
        renumbered = torch.zeros(len(targets), count, dtype=torch.bool)
        renumbered[:, positions] = marks > 0.5
        return renumbered

    def keep_outputs(self, rows: Sequence[int | None]) -> None:
        if self._thresholds:
            self._thresholds = [_EVEN_ODDS if row is None else self._thresholds[row] for row in rows]

    def state(self) -> dict[str, list[float]]:
        return {"thresholds": self.thresholds.tolist()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._thresholds = stored_numbers(state, "thresholds", len(self.names))

    def _weights_of(self, targets: Tensor) -> Tensor:
        if self.weights is None:
            return torch.ones_like(targets)
        absent, present = self.weights.to(targets)
        return torch.lerp(absent, present, targets)

    def _best_thresholds(self, answers: Answers) -> Tensor:
        metric = COUNTING.get(self.metric, micro_f1)
        return fit_thresholds(*_with_outputs(answers), metric, by_label=self.metric == "f1").double()

    @staticmethod
    def _measure(metric: str, answers: Answers, thresholds: Tensor) -> Tensor:
        if metric in RANKING:
            return RANKING[metric](_chances(answers), answers.targets)
        return COUNTING[metric](_predicted(answers, thresholds), answers.targets)


def _with_outputs(answers: Answers) -> tuple[Tensor, Tensor]:
    """Return the logits, and the truth about the labels that have one."""
    return answers.outputs.float(), answers.targets[:, : answers.outputs.shape[1]] > 0.5


def _chances(answers: Answers) -> Tensor:
    """Return the probability of each name, (samples, names). A logit that is not a number gives 0."""
    chances = answers.outputs.double().sigmoid().nan_to_num()
    return F.pad(chances, (0, answers.targets.shape[1] - chances.shape[1]))


def _predicted(answers: Answers, thresholds: Tensor) -> Tensor:
    return _chances(answers) > F.pad(thresholds, (0, answers.targets.shape[1] - len(thresholds)), value=1)


def _cells(values: Tensor) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 6) for value in values.tolist()]
