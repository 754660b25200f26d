"""A layer's inputs as rows: each channel's mean and deviation for a sample, or its value at each position."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.networks.taps.layers import Tap
from pstl_lightning.networks.taps.windows import Windows


class Pooling(NamedTuple):
    """How one tensor is pooled."""

    axis: int
    """Where the channels lie."""
    sequence_first: bool
    mask: Tensor | None
    """As (samples, positions), and 1 for the real ones."""


class Moments(NamedTuple):
    """Each channel's mean and mean square, as (rows, channels). A sample may have several rows."""

    mean: Tensor
    square: Tensor | None
    """None if the inputs have no positions."""
    unmasked: int
    """How many positions were pooled with no mask to say which are real."""


def sizes(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape as numbers. Comparing symbolic sizes would tie an export to its example's.

    In an export, a size that depends on the data is -1.
    """
    if not torch.compiler.is_compiling():
        return tensor.shape
    return tuple((size.node.hint or -1) if isinstance(size, torch.SymInt) else size for size in tensor.shape)


def dense(inputs: Tensor, masks: list[Tensor]) -> Tensor:
    """Undo quantisation, and the packing of padded batches by torch's own encoder."""
    if inputs.is_nested:
        inputs = inputs.to_padded_tensor(0.0)
        return F.pad(inputs, (0, 0, 0, masks[0].shape[1] - inputs.shape[1])) if masks else inputs
    return inputs.dequantize() if inputs.is_quantized else inputs


def find_pooling(
    tap: Tap, inputs: Tensor, swapped: bool, masks: list[Tensor], may_be_padded: bool
) -> Pooling | None:
    """Choose the first mask that fits. Return None if padding could not be kept out.

    ``swapped`` says that the positions' axis has changed places with the one before it.
    """
    shape = sizes(inputs)
    sequence_first = tap.sequence_first != swapped
    unmasked = Pooling(tap.axis, sequence_first, None)
    if len(shape) == 2:
        return _pooling_of_rows(shape[0], masks)
    if len(shape) == 4 and tap.in_attention and masks:
        return _pooling_of_heads(inputs, swapped, masks)
    if len(shape) != 3:
        return unmasked if len(shape) > 3 else None  # Feature maps have no padding.
    if not masks:
        return None if may_be_padded else unmasked
    shape = (shape[1], shape[0], shape[2]) if sequence_first else shape
    samples, positions = shape[0], shape[2 if tap.axis == 1 else 1]
    if (mask := fitting(masks, (samples, positions))) is not None:
        return Pooling(tap.axis, sequence_first, mask)
    return unmasked if positions == 1 and has_samples(masks, samples) else None


def find_head_pooling(head: Tap, inputs: Tensor, masks: list[Tensor]) -> Pooling | None:
    """The head's inputs are pooled even if no mask fits them."""
    return find_pooling(head, inputs, False, masks, False) or find_pooling(head, inputs, False, [], False)


def fitting(masks: list[Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Return the first mask of this shape."""
    for mask in masks:
        if sizes(mask) == shape:
            return mask
    return None


def has_samples(masks: list[Tensor], samples: int) -> bool:
    """Tell whether any mask is for so many samples."""
    return any(sizes(mask)[0] == samples for mask in masks)


def _pooling_of_rows(rows: int, masks: list[Tensor]) -> Pooling | None:
    """Each row is a sample, or else a position."""
    if not masks or has_samples(masks, rows):
        return Pooling(-1, False, None)
    for mask in masks:
        if prod(sizes(mask)) == rows:
            return Pooling(-1, False, mask)
    return None


def _pooling_of_heads(inputs: Tensor, swapped: bool, masks: list[Tensor]) -> Pooling | None:
    """The inputs are (samples, attention heads, positions, channels)."""
    if (mask := fitting(masks, (sizes(inputs)[0], sizes(inputs)[1 if swapped else 2]))) is None:
        return None
    return Pooling(-1, False, mask.unsqueeze(2 if swapped else 1).expand(inputs.shape[:3]).flatten(1))


def moments(pooling: Pooling, inputs: Tensor) -> Moments:
    """Pool ``inputs``. The result shares no memory with them, since a later layer may overwrite them."""
    mask = pooling.mask
    if inputs.ndim == 2:
        if mask is None:
            return Moments(inputs.to(torch.float32, copy=True), None, 0)
        inputs = inputs.unflatten(0, mask.shape)
    elif inputs.ndim == 3 and pooling.sequence_first:
        inputs = inputs.transpose(0, 1)
    values = inputs.float().movedim(pooling.axis, -1).flatten(1, -2)  # (rows, positions, channels)
    if mask is None:
        return Moments(values.mean(1), (values * values).mean(1), values.shape[1])
    shares = (mask / mask.sum(1, keepdim=True).clamp_min(1))[..., None]
    weighted = values * shares
    mean = weighted.sum(1)
    squares = weighted * values if weighted.requires_grad else weighted.mul_(values)
    return Moments(mean, squares.sum(1), 0)


def features(pooled: Moments, samples: int, windows: Windows | None) -> Tensor | None:
    """Return the means, and then any deviations.

    A sample's windows are pooled together. Unless told, each sample has equally many, as in Swin.
    """
    mean, square = pooled.mean, pooled.square
    if windows is not None and sizes(mean)[0] != sizes(windows.rows)[0]:
        mean = windows.pool(mean)
        square = None if square is None else windows.pool(square)
    elif mean.shape[0] != samples:
        if square is None or mean.shape[0] % samples:
            return None
        mean, square = (rows.unflatten(0, (samples, -1)).mean(1) for rows in (mean, square))
    if square is None:
        return mean
    # The floor hides the rounding of a constant channel, and keeps the root's slope finite.
    return torch.cat([mean, ((square - mean.square()).clamp_min(0) + 1e-4 * square + 1e-12).sqrt()], 1)


def by_position(values: Tensor, outputs: Tensor, sequence_first: bool, masks: list[Tensor]) -> Tensor | None:
    """Return a row of ``values`` for each row of the head's ``outputs``, if they have its positions.

    Both have their channels last, and either may have had its samples and positions flattened.
    """
    if sequence_first and values.ndim == 3:
        values = values.transpose(0, 1)
    own, wanted = sizes(values)[:-1], sizes(outputs)[:-1]
    masked = [sizes(mask) for mask in masks]
    if own in masked and wanted in masked and own[0] == wanted[0] and own[1] > wanted[1]:
        return values[:, : outputs.shape[1]].flatten(0, 1)  # The network added padding of its own.
    is_flattened = 1 in (len(own), len(wanted)) and prod(own) == prod(wanted)
    if own == wanted or (is_flattened and (len(own) != 2 or not masks or own in masked)):
        return values.reshape(-1, values.shape[-1])
    return None
