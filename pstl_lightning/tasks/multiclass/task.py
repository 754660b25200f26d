"""The task of giving each sample one class."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import classification

from pstl_lightning.errors import InputError
from pstl_lightning.readout import Classes
from pstl_lightning.readout.calibration import fit_scale
from pstl_lightning.tasks.multiclass.metrics import CALIBRATION_BINS, METRICS, probabilities, selection_score
from pstl_lightning.tasks.multiclass.pictures import draw_confusion, draw_reliability
from pstl_lightning.tasks.task import Answers, Task

_SCALE_PRIOR = 0.5
"""Narrow, since a trained network's logits are about right, and there are few samples to say otherwise."""


class Multiclass(Task):
    """Outputs are (samples, classes) logits, and targets are (samples,) indices of classes.

    A sample of a class that has no output counts as wrong, and is left out of the cross-entropy.

    Args:
        metric: One of ``METRICS``.
        class_weights: ``balanced`` makes each class count the same in the loss.
        noun: What pictures call the samples.
    """

    kind = "multiclass"
    mode = "max"

    def __init__(
        self, metric: str = "accuracy", class_weights: str | None = None, noun: str = "samples"
    ) -> None:
        super().__init__([], noun)
        self.metric = metric
        self.balanced = class_weights == "balanced"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's cross-entropy, times its class's weight."""
        return F.cross_entropy(outputs, targets, self.weights, reduction="none")

    def readout_targets(self, targets: Tensor) -> Classes | None:
        if targets.ndim != 1 or ((targets < 0) | (targets >= len(self.names))).any():
            return None
        return Classes.of(targets, len(self.names), self.weights)

    def calibration(self, answers: Answers) -> float:
        logits, labels, _ = answers
        usable = logits.isfinite().all(1) & (labels < logits.shape[1])
        return fit_scale(
            logits[usable].float(), Classes.of(labels[usable], logits.shape[1]).totals, _SCALE_PRIOR
        )

    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the metrics, the mean cross-entropy as ``loss``, and ``score``, which selects models."""
        logits, labels, _ = answers
        chances = _chances(answers)
        wanted = METRICS if testing else dict.fromkeys(["accuracy", self.metric])
        scores = {name: METRICS[name](chances, labels) for name in wanted}

        has_output = labels < logits.shape[1]
        log_chances = F.log_softmax(logits.float(), 1)
        losses = F.nll_loss(log_chances, labels * has_output, reduction="none")
        brier = log_chances.exp().square().sum(1) - 2 * (-losses).exp() * has_output + 1
        # A diverged network is wrong on every sample.
        scores["loss"] = losses[has_output].nan_to_num(torch.inf, torch.inf).mean()
        scores["score"] = selection_score(scores[self.metric], brier.nan_to_num(2.0).mean(), len(labels))
        return scores

    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Draw ``confusion.png`` and ``reliability.png``, and return the calibration error as ``ece``."""
        chances = _chances(answers)
        counts = classification.multiclass_confusion_matrix(chances, answers.targets, chances.shape[1])
        draw_confusion(counts.numpy(), answers.names, self.noun, folder / "confusion.png")

        best = chances.max(1)
        confidence = best.values.float()
        right = best.indices == answers.targets
        error = float(classification.binary_calibration_error(confidence, right, CALIBRATION_BINS))
        draw_reliability(confidence.numpy(), right.numpy(), error, self.noun, folder / "reliability.png")
        return {"ece": error}

    def columns(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return ``class`` and its ``probability``."""
        best = outputs.float().softmax(1).max(1)
        return {
            "class": [self.names[index] for index in best.indices.tolist()],
            "probability": [round(value, 6) for value in best.values.tolist()],
        }

    def learn(self, read_targets: Callable[[], Tensor]) -> None:
        """If balanced, give each class the same total weight, and the training samples a mean weight of 1."""
        if self.balanced:
            counts = read_targets().bincount(minlength=len(self.names))
            self.weights = counts.sum() / (counts.count_nonzero() * counts.clamp_min(1))

    def followed_metric(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        if self.metric == "accuracy" or len(self.names) < 2:
            return None
        metric = METRICS[self.metric]
        return lambda logits, labels: metric(probabilities(logits), labels)

    def count_outputs(self, targets: Tensor) -> int:
        return int(_require_classes(targets).max()) + 1

    def renumber(self, targets: Tensor, positions: Tensor, count: int) -> Tensor:
        return positions[_require_classes(targets)]


def _require_classes(targets: Tensor) -> Tensor:
    if targets.ndim != 1:
        raise InputError(
            "The network gives each sample one class, and the data has a row of labels for each. Give it "
            "classes or, to learn several labels from a loader of your own, set metric to micro_f1."
        )
    return targets


def _chances(answers: Answers) -> Tensor:
    """Return the probability of each name, (samples, names). Logits that are not finite answer wrongly."""
    logits, labels, names = answers
    count = max(2, len(names))
    chances = F.pad(probabilities(logits), (0, count - logits.shape[1]))
    diverged = ~logits.isfinite().all(1)
    wrong_class = (labels[diverged] == 0).long()
    chances[diverged] = F.one_hot(wrong_class, count).double()
    return chances
