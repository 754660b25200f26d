"""Temperature scaling (Guo et al., 2017), shrunk for a handful of images and folded into the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.networks.taps import TAP_PARAMETERS, taps_of

_LOG_SCALES = torch.linspace(-7, 4, 221)
_DOUBT = 0.5
"""The scale of the Laplace prior on the factor's logarithm. Its tails let clear evidence move it far."""


def fit_scale(logits: Tensor, labels: Tensor) -> float:
    """Return the factor for held-out ``logits`` that makes their probabilities true: 1 / temperature.

    It is the posterior mean of the logarithm, under a prior centred on 1. The best fit alone would be
    infinite whenever a few images are all right.
    """
    usable = logits.isfinite().all(1) & (labels < logits.shape[1])
    logits, labels = logits[usable].float().cpu(), labels[usable].cpu()
    losses = torch.stack([F.cross_entropy(logits * s, labels, reduction="sum") for s in _LOG_SCALES.exp()])
    posterior = (-losses - _LOG_SCALES.abs() / _DOUBT).softmax(0)
    return float((posterior @ _LOG_SCALES).exp())


@torch.no_grad()
def scale_outputs(network: nn.Module, head: Sequence[str], factor: float) -> None:
    """Multiply the logits by ``factor``, through the parameters named in ``head`` and any taps."""
    for name in (*head, *(TAP_PARAMETERS[:2] if taps_of(network) else ())):
        network.get_parameter(name).mul_(factor)
