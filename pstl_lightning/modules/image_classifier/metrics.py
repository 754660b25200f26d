"""The metrics that a classifier can be selected by, and the scores of one pass over labelled images."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional import classification

from pstl_lightning.datamodules.class_names import merge_classes

CALIBRATION_BINS = 15


def accuracy(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the share of right answers. Each metric takes probabilities as (images, classes)."""
    return classification.multiclass_accuracy(chances, truth, chances.shape[1], "micro", validate_args=False)


def f1(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the mean F1 of the classes that occur or are predicted."""
    return classification.multiclass_f1_score(chances, truth, chances.shape[1], "macro", validate_args=False)


def balanced_accuracy(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the mean recall of the classes that occur. torchmetrics' mean would count others as 0."""
    each = classification.multiclass_recall(chances, truth, chances.shape[1], "none", validate_args=False)
    return each[truth.unique()].mean()


def auroc(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the mean AUROC of each class that occurs against the rest, or a half if only one does."""
    if len(present := truth.unique()) < 2:
        return torch.tensor(0.5, device=chances.device)
    each = [classification.binary_auroc(chances[:, c], truth == c, validate_args=False) for c in present]
    return torch.stack(each).mean().float()


METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    metric.__name__: metric for metric in (accuracy, f1, auroc, balanced_accuracy)
}


def probabilities(logits: Tensor) -> Tensor:
    """Return them on the CPU in double precision, where confident answers still differ, as AUROC needs."""
    return logits.cpu().double().softmax(1)


def selection_score(value: Tensor, brier: Tensor, images: int) -> Tensor:
    """Break a metric's ties by the mean Brier score, which lies in 0..2 and so counts for under one image.

    Cross-entropy would stop training too early: it rises while accuracy still does.
    """
    return value - brier / (2 * images)


class Scorecard:
    """Score a network's ``outputs`` against labels that index ``classes``, matching the two by name.

    An image of a class that the network lacks counts as wrong, and is left out of the cross-entropy.
    Nothing is synchronised between ranks: each of them sees every image.
    """

    def __init__(self, outputs: Sequence[str], classes: Sequence[str], device: torch.device) -> None:
        self.names, positions = merge_classes(outputs, classes)
        self._positions = torch.tensor(positions, device=device)
        self._batches: list[tuple[Tensor, Tensor]] = []
        self.images = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self._batches.append((logits.cpu(), self._positions[labels].cpu()))
        self.images += len(labels)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Return every image's logits, and its class as an index into ``names``."""
        logits, truth = map(torch.cat, zip(*self._batches, strict=True))
        return logits, truth

    def scores(self, selected_by: str, also: Iterable[str] = ()) -> dict[str, Tensor]:
        """Return the mean cross-entropy, the named metrics, and ``score``, by which models are selected."""
        logits, truth = self.outputs()
        chances = self._chances(logits, truth)
        known, log_probabilities = truth < logits.shape[1], F.log_softmax(logits.float(), 1)
        loss = F.nll_loss(log_probabilities, truth * known, reduction="none")
        brier = log_probabilities.exp().square().sum(1) - 2 * (-loss).exp() * known + 1
        found = {name: METRICS[name](chances, truth) for name in dict.fromkeys([*also, selected_by])}
        # A diverged network is wrong on every image.
        found["loss"] = loss[known].nan_to_num(torch.inf, torch.inf).mean()
        found["score"] = selection_score(found[selected_by], brier.nan_to_num(2.0).mean(), self.images)
        return {name: value.to(self._positions.device) for name, value in found.items()}

    def confusion(self) -> Tensor:
        """Return the counts: a row for each true class, a column for each predicted one."""
        logits, truth = self.outputs()
        chances = self._chances(logits, truth)
        return classification.multiclass_confusion_matrix(chances, truth, chances.shape[1])

    def confidences(self) -> tuple[Tensor, Tensor]:
        """Return the probability that each answer was given, and whether it was right."""
        logits, truth = self.outputs()
        confidence, guess = self._chances(logits, truth).max(1)
        return confidence.float(), guess == truth

    def calibration_error(self) -> float:
        """Return the mean gap between confidence and accuracy, over equally wide bins of confidence."""
        return float(classification.binary_calibration_error(*self.confidences(), CALIBRATION_BINS))

    def _chances(self, logits: Tensor, truth: Tensor) -> Tensor:
        count = max(2, len(self.names))
        chances = F.pad(probabilities(logits), (0, count - logits.shape[1]))
        diverged = ~logits.isfinite().all(1)
        chances[diverged] = F.one_hot((truth[diverged] == 0).long(), count).double()
        return chances
