"""The probability above which each of several labels is given, from outputs for unseen samples."""

from collections.abc import Callable

import torch
from torch import Tensor

_LOGITS = torch.linspace(-5, 3, 81)
"""The thresholds that are tried, as log-odds."""
_SMOOTHING = 0.3
"""In log-odds. A metric is jagged in the threshold, and its highest tooth is mostly chance."""
_TIE_BREAKER = 1e-3
"""Where many thresholds do equally well, as on samples that are all right, it picks the nearest to a half."""


def fit_thresholds(
    logits: Tensor, truth: Tensor, metric: Callable[[Tensor, Tensor], Tensor], by_label: bool = False
) -> Tensor:
    """Return the (labels,) probabilities that give the highest ``metric``.

    Most labels have too few samples for a threshold of their own, and calibrated ones need none.

    Args:
        logits: (samples, labels), from a model that has not seen the samples.
        truth: (samples, labels), boolean.
        metric: From the predicted labels and the true ones to a score.
        by_label: Whether the metric counts rare labels like common ones, so that they may need less.
    """
    if not truth.any():
        return torch.full((truth.shape[1],), 0.5)
    rarity = ((truth.sum(0) + 1) / (len(truth) + 2)).logit()
    leanings = torch.tensor([0.0, 0.25, 0.5, 0.75] if by_label else [0.0])
    cuts = _LOGITS[:, None] + leanings[:, None, None] * (rarity - rarity.mean())  # (leanings, tried, labels)
    scores = torch.stack([metric(logits > own, truth) for own in cuts.flatten(0, 1)]).view(cuts.shape[:2])
    nearness = (-((_LOGITS[:, None] - _LOGITS) / _SMOOTHING).square() / 2).softmax(0)
    merits = scores.float() @ nearness - _TIE_BREAKER * cuts.abs().mean(2)
    return cuts.flatten(0, 1)[merits.argmax()].sigmoid()
