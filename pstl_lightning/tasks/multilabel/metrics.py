"""The metrics for several labels a sample. Each takes tensors of the shape (samples, labels).

The counting ones also take several decisions at once, along a first axis, as a search for thresholds needs.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics.functional import classification

Metric = Callable[[Tensor, Tensor], Tensor]


def micro_f1(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the F1 of all decisions together."""
    return 2 * (predicted & truth).sum((-2, -1)) / (predicted.sum((-2, -1)) + truth.sum()).clamp_min(1)


def f1_by_label(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return each label's F1, which is NaN if it neither occurs nor is predicted."""
    return 2 * (predicted & truth).sum(-2) / (predicted.sum(-2) + truth.sum(0))


def f1(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the mean F1 of the labels that occur or are predicted."""
    return f1_by_label(predicted, truth).nanmean(-1).nan_to_num()


def exact_match(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the share of samples whose labels are all right."""
    return (predicted == truth).all(-1).float().mean(-1)


def auroc(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the mean AUROC of the labels that some samples have and some lack, or else a half."""
    return _mean_by_label(classification.binary_auroc, chances, truth, 0.5)


def average_precision(chances: Tensor, truth: Tensor) -> Tensor:
    """Return the mean average precision of the same labels, or else 0."""
    return _mean_by_label(classification.binary_average_precision, chances, truth, 0.0)


def _mean_by_label(metric: Callable[..., Tensor], chances: Tensor, truth: Tensor, otherwise: float) -> Tensor:
    varies = (truth.any(0) & ~truth.all(0)).nonzero()[:, 0]
    each = [metric(chances[:, at], truth[:, at].long(), validate_args=False) for at in varies]
    return torch.stack(each).mean().float() if each else torch.tensor(otherwise)


COUNTING: dict[str, Metric] = {metric.__name__: metric for metric in (micro_f1, f1, exact_match)}
"""These take the predicted labels."""
RANKING: dict[str, Metric] = {metric.__name__: metric for metric in (auroc, average_precision)}
"""These take the probabilities."""
METRICS = COUNTING | RANKING
