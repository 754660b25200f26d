"""Which positions are real, as far as the arguments of a network's layers tell."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from pstl_lightning.networks.taps.layers import is_inside
from pstl_lightning.networks.taps.pooling import fitting, has_samples, sizes
from pstl_lightning.networks.taps.windows import Windows

WINDOWED = (nn.Conv1d, nn.AvgPool1d, nn.MaxPool1d)
"""The layers whose arithmetic says what becomes of a mask."""
_MARKS_REAL = "attention_mask"
_MARKS_PADDING = ("src_key_padding_mask", "key_padding_mask", "padding_mask")


class MaskArgument(NamedTuple):
    """Where a layer takes a mask."""

    layer: str
    name: str
    position: int
    is_callers: bool
    """Whether it has the documented meaning. Inner layers may be given anything under the same name."""


def find_mask_argument(name: str, layer: nn.Module) -> MaskArgument | None:
    """Return the argument by which the layer of this name takes a mask, if it has one."""
    arguments = list(inspect.signature(layer.forward).parameters)
    for argument in (_MARKS_REAL, *_MARKS_PADDING):
        if argument in arguments:
            is_callers = not name or "input_ids" in arguments or "key_padding" in argument
            return MaskArgument(name, argument, arguments.index(argument), is_callers)
    return None


class Masks:
    """The masks of one forward pass, each as (samples, positions) and 1 for the real ones."""

    def __init__(self) -> None:
        self.may_be_padded = False
        self.windows: Windows | None = None
        self.outermost: Tensor | None = None
        """The first mask of two axes, which is all that flat weights go by."""
        self._outermost_layer: str | None = None
        self._outermost_given: Tensor | None = None
        self._by_layer: dict[str, Tensor] = {}
        self._is_given = False
        self._may_read_tokens = True

    def known(self, flat: bool = False) -> list[Tensor]:
        """Return the masks to try, the latest first."""
        outermost = [] if self.outermost is None else [self.outermost]
        return outermost if flat else [*reversed(self._by_layer.values()), *outermost]

    def note_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Take the arguments of the network itself."""
        self.windows = next((value for value in inputs.values() if isinstance(value, Windows)), None)
        # What a mask of another name marks cannot be known.
        self.may_be_padded = any(
            value is not None and ("mask" in name or "len" in name) for name, value in inputs.items()
        )
        tensors = [it for it in tree_leaves(list(inputs.values())) if isinstance(it, Tensor) and it.ndim > 1]
        # A network that is given pixels alone looks up positions in its embeddings, and not tokens.
        self._may_read_tokens = not tensors or not all(tensor.is_floating_point() for tensor in tensors)

    def note_argument(self, argument: MaskArgument, given: object) -> None:
        """Take what a layer was given as its mask."""
        self._forget(argument.layer)
        if not isinstance(given, Tensor) or given.ndim < 2:
            return
        if given.ndim == 2 and self.outermost is None:
            self.outermost = _real(argument, given)
            self._outermost_layer = argument.layer
            self._outermost_given = given
        if given is self._outermost_given and self.outermost is not None:
            self._by_layer[argument.layer] = self.outermost
        elif self._is_news(argument, given):
            self._by_layer[argument.layer] = _real(argument, given)
        else:
            return
        self._is_given = True

    def note_tokens(self, name: str, ids: Tensor, padding_idx: int | None, pad_token: int | None) -> None:
        """Take what an embedding looks up. Its own ``padding_idx`` goes before its model's ``pad_token``."""
        if ids.ndim != 2:
            return
        self._forget(name)
        self.may_be_padded |= self._may_read_tokens
        padding = pad_token if padding_idx is None else padding_idx
        if self.outermost is None and padding_idx is not None:
            self.outermost = (ids != padding_idx).float()
            self._outermost_layer = name
        elif not self._is_given and padding is not None:
            self._by_layer[name] = (ids != padding).float()
        elif self._is_given and fitting(self.known(), sizes(ids)) is None:
            latest = self.known()[:1]
            if latest and sizes(latest[0])[0] == sizes(ids)[0] and sizes(latest[0])[1] < sizes(ids)[1]:
                # The network padded the tokens further, as Longformer does to fill its windows.
                self._by_layer[name] = F.pad(latest[0], (0, ids.shape[1] - latest[0].shape[1]))

    def note_windows(self, name: str, layer: Any, inputs: Tensor, outputs: Tensor) -> None:
        """Follow a mask through a layer that changes the length, such as those that read a waveform.

        The real outputs are those that the sample would have had without padding.
        """
        self._forget(name)
        if inputs.ndim != 3 or sizes(inputs)[2] == sizes(outputs)[2]:
            return
        if (mask := fitting(self.known(), sizes(inputs)[::2])) is None:
            return
        kernel, stride, dilation = (
            _number(getattr(layer, it, 1)) for it in ("kernel_size", "stride", "dilation")
        )
        padding = 0 if layer.padding == "valid" else _number(layer.padding)
        first = (mask.cumsum(1) == 0).sum(1, keepdim=True)
        end = first + mask.long().sum(1, keepdim=True) + 2 * padding
        starts = torch.arange(outputs.shape[2], device=mask.device) * stride
        self._by_layer[name] = ((starts >= first) & (starts + dilation * (kernel - 1) < end)).float()

    def _is_news(self, argument: MaskArgument, given: Tensor) -> bool:
        is_first_of_encoder = not any(is_inside(argument.layer, outer) for outer in self._by_layer)
        if argument.is_callers or (given.ndim == 2 and is_first_of_encoder):
            return True
        samples, positions = sizes(given)[0], sizes(given)[-1]
        is_of_samples = has_samples(self.known(), samples)
        return self._is_given and is_of_samples and fitting(self.known(), (samples, positions)) is None

    def _forget(self, layer: str) -> None:
        """A layer that runs again has other inputs, and so have those that followed it."""
        if self._outermost_layer == layer:
            self.outermost = self._outermost_layer = self._outermost_given = None
        if layer in self._by_layer:
            names = list(self._by_layer)
            self._by_layer = {name: self._by_layer[name] for name in names[: names.index(layer)]}
            self._is_given = self._is_given and bool(self._by_layer)


def _real(argument: MaskArgument, given: Tensor) -> Tensor:
    if given.ndim == 2:
        return (given != 0 if argument.name == _MARKS_REAL else given == 0).float()
    # A position is real if any other may attend to it. That is the higher value, be it 1 to 0 or 0 to -inf.
    scores = given.float() if argument.name == _MARKS_REAL else -given.float().abs()
    best = scores.flatten(1, -2).amax(1)
    return (best > best.amax(1, keepdim=True) - 0.5).float()


def _number(setting: int | tuple[int]) -> int:
    return setting if isinstance(setting, int) else setting[0]
