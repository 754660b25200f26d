"""Taps: a linear function of every layer's pooled inputs, added to a network's outputs.

Reading the earlier layers is Head2Toe's idea (Evci et al., 2022).
"""

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.errors import InputError
from pstl_lightning.networks.pooling import Moments, features, moments

Network = TypeVar("Network", bound=nn.Module)

TAP_PARAMETERS = ("tap_weight", "tap_bias", "tap_gain")
"""What :func:`add_taps` adds. Outputs are ``head * (1 + tap_gain) + tap_weight @ features + tap_bias``."""
_MARKS_REAL, _MARKS_PADDING = (
    ("attention_mask",),
    ("src_key_padding_mask", "key_padding_mask", "padding_mask"),
)


def add_taps(network: Network, head: str | None = None) -> Network:
    """Let a search read every layer of ``network``, which is changed in place and returned.

    Its outputs stay as they are until a search moves the taps. Gradients leave the taps alone, and weights
    that were saved without them still load.

    Example::

        self.net = add_taps(timm.create_model("resnet18", pretrained=True, num_classes=6))

    Args:
        network: Any network that ends in a linear layer. It may be frozen, or quantised to int8.
        head: The name of that layer. Default: the last linear layer.

    Raises:
        InputError: If the network has no such layer, is TorchScript, or has layers whose size is not known.
    """
    if not isinstance(network, nn.Module):
        raise InputError(f"add_taps takes a torch.nn.Module, not {type(network).__name__}.")
    inner = getattr(network, "_orig_mod", network)  # torch.compile's wrapper
    if taps_of(inner) is None:
        vars(inner)["_taps"] = Taps(inner, head)
    return network


def taps_of(network: nn.Module) -> "Taps | None":
    """Return the taps that were added to this very module."""
    taps: Taps | None = vars(network).get("_taps")
    return taps


def is_tap(name: str) -> bool:
    """Tell whether :func:`add_taps` added the parameter of this name."""
    return name.rpartition(".")[2] in TAP_PARAMETERS


def without_idle_taps(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict without its taps if none has moved, so that the bare architecture loads it."""
    idle = not any(tensor.any() for name, tensor in weights.items() if is_tap(name))
    return {name: tensor for name, tensor in weights.items() if not (idle and is_tap(name))}


@dataclass(frozen=True)
class Tap:
    """One layer's place in ``tap_weight``: from column ``start``, each channel's mean, then deviation."""

    layer: str
    channels: int
    start: int
    axis: int
    sequence_first: bool
    final: bool
    """Whether it reads the network's last features."""


@dataclass
class Reading:
    """What the taps saw while :meth:`Taps.reading` lasted."""

    features: dict[int, Tensor] = field(default_factory=dict)
    """By tap, as (samples, columns). A tensor that several layers read appears once."""
    unmasked: dict[int, int] = field(default_factory=dict)
    heads: int = 0
    late: list[str] = field(default_factory=list)
    """The layers that ran after the head."""


@dataclass
class _Pass:
    """What has been seen since the head last ran."""

    wanted: list[bool]
    pooled: dict[int, Moments] = field(default_factory=dict)
    read: dict[int, Any] = field(default_factory=dict)
    mask: Tensor | None = None
    mask_source: nn.Module | None = None
    reads_tokens: bool = False


class Taps:
    """The hooks on one network. Its three parameters lie on the network itself, which gains no child."""

    def __init__(self, network: nn.Module, head: str | None) -> None:
        self.network, self.head_name = network, _find_head(network, head)
        self.taps = _plan(network, self.head_name)
        self._passes: dict[int, _Pass] = {}
        self._moved = [False] * len(self.taps)
        self._active = False
        self._reading: Reading | None = None
        self._paused = False
        like = next((p for p in network.parameters() if p.is_floating_point()), torch.empty(0))
        outputs, width = int(self.head.out_features), sum(2 * tap.channels for tap in self.taps)
        for name, shape in zip(TAP_PARAMETERS, [(outputs, width), (outputs,), (1,)], strict=True):
            network.register_parameter(name, nn.Parameter(like.new_zeros(shape), requires_grad=False))
        self._arguments = list(inspect.signature(network.forward).parameters)
        network.register_forward_pre_hook(self._begin, with_kwargs=True)
        for layer in network.modules():
            arguments = list(inspect.signature(layer.forward).parameters)
            if isinstance(layer, nn.Embedding):
                layer.register_forward_pre_hook(self._note_tokens)
            elif names := [name for name in (*_MARKS_REAL, *_MARKS_PADDING) if name in arguments]:
                hook = partial(self._note_mask, names[0], arguments.index(names[0]))
                layer.register_forward_pre_hook(hook, with_kwargs=True)
        for index, tap in enumerate(self.taps):
            layer = network.get_submodule(tap.layer)
            if tap.final and tap.layer != self.head_name:
                layer.register_forward_hook(partial(self._pool_output, index))
            else:
                layer.register_forward_pre_hook(partial(self._pool, index))
        self.head.register_forward_hook(self._add)
        network.register_load_state_dict_pre_hook(_accept_untapped)
        network.register_load_state_dict_post_hook(self.refresh)

    @property
    def head(self) -> Any:
        """The output layer."""
        return self.network.get_submodule(self.head_name)

    @property
    def moved(self) -> bool:
        """Whether the taps change the outputs."""
        self.refresh()
        return self._active

    def refresh(self, *_: object) -> None:
        """Note which taps have weights. Compiled and exported code cannot look for itself."""
        weight, bias, gain = self._parameters()
        if weight.is_meta:
            return
        starts = [tap.start for tap in self.taps]
        used = weight.detach().any(0).cumsum(0)[[start - 1 for start in starts[1:]] + [-1]]
        trained = weight.requires_grad
        self._moved = [trained or count > 0 for count in used.diff(prepend=used.new_zeros(1)).tolist()]
        self._active = any(self._moved) or bool(bias.any() | gain.any())

    def select_outputs(self, rows: Sequence[int | None]) -> None:
        """Follow the head, whose output ``i`` is now a copy of output ``rows[i]``, or new if that is None."""
        kept = [row for row in rows if row is not None]
        for name in TAP_PARAMETERS[:2]:
            old = self.network.get_parameter(name).detach()
            new = old[kept].mean(0) if kept else torch.zeros_like(old[0])
            values = torch.stack([new if row is None else old[row] for row in rows])
            self.network.register_parameter(name, nn.Parameter(values, requires_grad=False))
        if not kept:
            self.network.get_parameter("tap_gain").data.zero_()
        self.refresh()

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        """Pool every layer, and yield what the next forward pass shows."""
        self._reading = Reading()
        self._passes.clear()
        try:
            yield self._reading
        finally:
            self._reading = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Neither pool nor add anything."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            self._passes.clear()

    def _parameters(self) -> list[Tensor]:
        return [getattr(self.network, name) for name in TAP_PARAMETERS]

    def _pass(self) -> _Pass:
        if (key := _thread()) not in self._passes:
            if not torch.compiler.is_compiling():
                self.refresh()
            everything = [not self._paused] * len(self.taps)
            self._passes[key] = _Pass(everything if self._reading or self._paused else self._moved)
        return self._passes[key]

    def _begin(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._passes.pop(_thread(), None)
        given = [*zip(self._arguments, args, strict=False), *kwargs.items()]
        # What a mask of another name marks cannot be known.
        if any(value is not None and ("mask" in name or "len" in name) for name, value in given):
            self._pass().reads_tokens = True

    def _note_mask(self, name: str, position: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        """The outermost layer that is given a mask of tokens decides."""
        state, mask = self._pass(), args[position] if position < len(args) else kwargs.get(name)
        if state.mask_source is layer:
            state.mask = state.mask_source = None
        if state.mask_source is None and isinstance(mask, Tensor) and mask.ndim == 2:
            state.mask, state.mask_source = (mask != 0 if name in _MARKS_REAL else mask == 0).float(), layer

    def _note_tokens(self, layer: Any, args: Any) -> None:
        state = self._pass()
        if args and args[0].ndim == 2:
            if state.mask_source in (None, layer) and layer.padding_idx is not None:
                state.mask, state.mask_source = (args[0] != layer.padding_idx).float(), layer
            state.reads_tokens = True

    def _pool_output(self, index: int, layer: nn.Module, _: Any, output: Any) -> None:
        self._pool(index, layer, (output,))

    def _pool(self, index: int, _: nn.Module, args: Any) -> None:
        state, tap = self._pass(), self.taps[index]
        if not (state.wanted[index] and args and isinstance(inputs := args[0], Tensor)):
            return
        if self._reading:
            if self._reading.heads:
                self._reading.late.append(tap.layer)
            seen = state.read.get(id(inputs))
            if seen and seen[0] != index and seen[1]() is inputs and not tap.final:
                return
            state.read[id(inputs)] = index, ref(inputs)
        # Tokens with no mask may be padding, which must not count.
        if state.reads_tokens and state.mask is None and inputs.ndim == 3:
            return
        with torch.autocast(inputs.device.type, enabled=False):
            pooled = moments(inputs, tap.axis, tap.sequence_first, state.mask)
        if pooled is not None and pooled.mean.shape[1] == tap.channels:
            # A later layer may overwrite the inputs.
            state.pooled[index] = pooled._replace(mean=pooled.mean.clone())

    def _add(self, _: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        state = self._pass()
        del self._passes[_thread()]
        if self._paused or not (self._active or self._reading):
            return None
        output = output.dequantize() if output.is_quantized else output
        pooled = {index: features(found, output.shape[0]) for index, found in state.pooled.items()}
        found = {index: values for index, values in pooled.items() if values is not None}
        if self._reading:
            self._reading.features, self._reading.heads = found, self._reading.heads + 1
            self._reading.unmasked = {index: state.pooled[index].unmasked for index in found}
        if not self._active:
            return output
        weight, bias, gain = self._parameters()
        added = bias.float().expand(output.shape[0], -1)
        with torch.autocast(output.device.type, enabled=False):
            for index, tap in enumerate(self.taps):
                if self._moved[index] and index in found:
                    columns = weight[:, tap.start : tap.start + found[index].shape[1]]
                    added = torch.addmm(added, found[index], columns.float().T)
                elif self._moved[index] and not weight.requires_grad:
                    raise InputError(
                        f"The tap on {tap.layer} saw nothing that it could pool, so the outputs would be "
                        "wrong. Call the whole network as the search did, with any attention mask."
                    )
        added = added[:, *[None] * (output.ndim - 2)]
        return (output.float() * (1 + gain.float()) + added).to(output.dtype)


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def _accept_untapped(network: nn.Module, weights: dict[str, Any], prefix: str, *_: object) -> None:
    if not any(prefix + name in weights for name in TAP_PARAMETERS) and any(
        k.startswith(prefix) for k in weights
    ):
        weights.update({prefix + name: torch.zeros_like(getattr(network, name)) for name in TAP_PARAMETERS})


def _is_linear(layer: nn.Module) -> bool:
    """Quantised layers are no subclass of ``nn.Linear``."""
    return hasattr(layer, "in_features") and hasattr(layer, "out_features") and hasattr(layer, "weight")


def _find_head(network: nn.Module, head: str | None) -> str:
    kind = type(network).__name__
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
        raise InputError(
            f"{kind} holds TorchScript, which hides its layers. Tap the network before scripting."
        )
    if any(map(is_lazy, network.parameters())):
        raise InputError(
            f"{kind} has lazy layers, whose sizes are not known yet. Run one batch through it first."
        )
    linear: list[str] = []
    for name, layer in network.named_modules():
        # An adapter's own layers, as in LoRA, lie inside the layer that it wraps.
        if _is_linear(layer) and not (linear and name.startswith(f"{linear[-1]}.")):
            linear.append(name)
    if not linear:
        raise InputError(f"{kind} has no linear layer for the taps to add to. End it in an nn.Linear.")
    if head is not None and head not in linear:
        raise InputError(f"head: {kind} has no linear layer {head!r}. Its last are {', '.join(linear[-3:])}.")
    return linear[-1] if head is None else head


def _plan(network: nn.Module, head: str) -> list[Tap]:
    """Tap what each linear, convolution and attention layer reads, and what the last normalisation gives."""
    layers, found, norm = dict(network.named_modules()), list[tuple[str, int, int]](), None
    for name, layer in layers.items():
        own: Any = layer
        if name == head or name.startswith(f"{head}."):
            continue
        if _is_linear(layer) or hasattr(layer, "nx"):  # GPT-2's linear layers call their width nx.
            found.append((name, getattr(layer, "in_features", None) or own.nx, -1))
        elif isinstance(layer, nn.MultiheadAttention):
            found.append((name, layer.embed_dim, -1))
        elif hasattr(layer, "kernel_size") and getattr(layer, "in_channels", 0) > 4:  # Not the pixels.
            found.append((name, own.in_channels, 1))
        elif (
            type(layer).__name__.removesuffix("2d").endswith(("LayerNorm", "RMSNorm"))
            and own.weight is not None
        ):
            norm = name, own.weight.shape[-1], 1 if type(layer).__name__.endswith("2d") else -1
    last: Any = layers[head]
    taps, start = [], 0
    for position, (name, channels, axis) in enumerate(
        [*found, *filter(None, [norm]), (head, last.in_features, -1)]
    ):
        parent = layers[name.rpartition(".")[0]]
        attention = getattr(parent, "self_attn", layers[name])
        sequence_first = isinstance(attention, nn.MultiheadAttention) and not attention.batch_first
        taps.append(Tap(name, channels, start, axis, sequence_first, position >= len(found)))
        start += 2 * channels
    return taps
