"""The metrics that a classifier can be selected by.

Each takes probabilities as (samples, classes), and the true classes as (samples,).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics.functional import classification

CALIBRATION_BINS = 15


def accuracy(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the share of right answers."""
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


def selection_score(value: Tensor, brier: Tensor, samples: int) -> Tensor:
    """Break a metric's ties by the mean Brier score, which lies in 0..2 and so counts for under one sample.

    Cross-entropy would stop training too early: it rises while accuracy still does.
    """
    return value - brier / (2 * samples)
