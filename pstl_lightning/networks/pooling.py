"""A layer's inputs as one row per sample: each channel's mean and deviation over the real positions."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """Each channel's mean and mean square, as (rows, channels). A sample may have several rows."""

    mean: Tensor
    square: Tensor | None
    """None if the inputs have no positions."""
    unmasked: int
    """How many positions were pooled with no mask to say which are real."""


def moments(inputs: Tensor, axis: int, sequence_first: bool, mask: Tensor | None) -> Moments | None:
    """Pool ``inputs``, whose channels lie along ``axis``. Return None if ``mask`` does not fit them.

    ``mask`` is (samples, tokens), and is 1 for real tokens. It does not apply to feature maps.
    """
    if inputs.is_nested:  # torch's own encoder packs its padded batches.
        inputs = inputs.to_padded_tensor(0.0)
        mask = None if mask is None else mask[:, : inputs.shape[1]]
    inputs = inputs.dequantize() if inputs.is_quantized else inputs.float()
    if sequence_first and inputs.ndim == 3:
        inputs = inputs.transpose(0, 1)
    if inputs.ndim == 2 and mask is not None and inputs.shape[0] != mask.shape[0]:
        if inputs.shape[0] != mask.numel():
            return None
        inputs = inputs.unflatten(0, mask.shape)
    if inputs.ndim <= 2:
        return Moments(inputs, None, 0) if inputs.ndim == 2 else None
    values = inputs.movedim(axis, -1).flatten(1, -2)  # (rows, positions, channels)
    if mask is None or inputs.ndim > 3:
        return Moments(values.mean(1), values.square().mean(1), values.shape[1])
    if values.shape[:2] != mask.shape:
        return None
    shares = (mask / mask.sum(1, keepdim=True).clamp_min(1))[:, None]
    return Moments((shares @ values)[:, 0], (shares @ values.square())[:, 0], 0)


def features(pooled: Moments, samples: int) -> Tensor | None:
    """Return the means, and then any deviations. A sample's windows, as in Swin, are pooled together."""
    mean, square = pooled.mean, pooled.square
    if mean.shape[0] != samples:
        if square is None or mean.shape[0] % samples:
            return None
        mean, square = (rows.unflatten(0, (samples, -1)).mean(1) for rows in (mean, square))
    if square is None:
        return mean
    # The floor hides the rounding of a constant channel, and keeps the root's slope finite.
    return torch.cat([mean, ((square - mean.square()).clamp_min(0) + 1e-4 * square + 1e-12).sqrt()], 1)
