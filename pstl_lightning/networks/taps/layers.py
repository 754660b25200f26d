"""Which layer of a network is its head, and which layers are tapped."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pstl_lightning.errors import InputError

MOST_CALLS = 32
"""A layer that runs several times before the head is read on this many calls, from the first."""
_MOST_PIXEL_CHANNELS = 4


class Site(NamedTuple):
    """One call of one tap's layer. Sorted sites are in the order of the layers."""

    tap: int
    call: int


@dataclass(frozen=True)
class Tap:
    """A layer that is read."""

    layer: str
    channels: int
    axis: int = -1
    """Where the channels lie."""
    sequence_first: bool = False
    """Whether the layer declares that it takes (positions, samples, channels)."""
    in_attention: bool = False
    """Whether it lies in a layer that takes a mask, where a fourth axis is one of attention heads."""
    final: bool = False
    """Whether it reads the network's last features."""
    reads_output: bool = False


def is_linear(layer: nn.Module) -> bool:
    """Quantised layers are no subclass of ``nn.Linear``."""
    return hasattr(layer, "in_features") and hasattr(layer, "out_features") and hasattr(layer, "weight")


def is_inside(name: str, outer: str) -> bool:
    """Tell whether the module ``name`` is the module ``outer``, or a part of it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def find_head(network: nn.Module, head: str | None) -> str:
    """Return the name of the output layer, which is ``head`` if that is given."""
    kind = type(network).__name__
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules()):
        raise InputError(
            f"{kind} holds TorchScript, which hides its layers. Tap the network before scripting."
        )
    if any(map(is_lazy, network.parameters())):
        raise InputError(
            f"{kind} has lazy layers, whose sizes are not known yet. Run one batch through it first."
        )
    linear = _linear_layers(network)
    if not linear:
        raise InputError(f"{kind} has no linear layer for the taps to add to. End it in an nn.Linear.")
    if head is not None and head not in linear:
        raise InputError(f"head: {kind} has no linear layer {head!r}. Its last are {', '.join(linear[-3:])}.")
    return linear[-1] if head is None else head


def find_new_head(network: nn.Module, old: str) -> str | None:
    """Return the last linear layer of whatever took the place of the head ``old``, if it has one."""
    names = {name for name, _ in network.named_modules()}
    place = old
    while place not in names:
        place = place.rpartition(".")[0]
    return next((name for name in reversed(_linear_layers(network)) if is_inside(name, place)), None)


def plan_taps(network: nn.Module, head: str) -> list[Tap]:
    """Tap what each linear, convolution and attention layer reads, and what the last normalisation gives.

    The head comes last. Stored weights have their columns in this order, so it must never change.
    """
    layers: dict[str, Any] = dict(network.named_modules())
    others = [name for name in layers if name != head and not name.startswith(f"{head}.")]
    taps = {name: tap for name in others if (tap := _tap_on_inputs(layers, name))}
    norms = [tap for name in others if name not in taps and (tap := _tap_on_norm(layers, name))]
    last = Tap(head, layers[head].in_features, -1, _is_sequence_first(layers, head), final=True)
    return [*taps.values(), *norms[-1:], last]


def _tap_on_inputs(layers: dict[str, Any], name: str) -> Tap | None:
    layer, sequence_first = layers[name], _is_sequence_first(layers, name)
    if is_linear(layer) or hasattr(layer, "nx"):  # GPT-2's linear layers call their width nx.
        parent = name.rpartition(".")[0]
        arguments = inspect.signature(layers[parent].forward).parameters
        in_attention = bool(parent) and "attention_mask" in arguments
        channels = getattr(layer, "in_features", None) or layer.nx
        return Tap(name, channels, -1, sequence_first, in_attention)
    if isinstance(layer, nn.MultiheadAttention):
        return Tap(name, layer.embed_dim, -1, sequence_first)
    if hasattr(layer, "kernel_size") and getattr(layer, "in_channels", 0) > _MOST_PIXEL_CHANNELS:
        return Tap(name, layer.in_channels, 1, sequence_first)
    return None


def _tap_on_norm(layers: dict[str, Any], name: str) -> Tap | None:
    kind = type(layers[name]).__name__
    if not kind.removesuffix("2d").endswith(("LayerNorm", "RMSNorm")):
        return None
    if (weight := getattr(layers[name], "weight", None)) is None:
        return None
    axis = 1 if kind.endswith("2d") else -1
    return Tap(name, weight.shape[-1], axis, _is_sequence_first(layers, name), final=True, reads_output=True)


def _linear_layers(network: nn.Module) -> list[str]:
    """Return their names in order. A Hugging Face model may declare its head before its encoder."""
    linear: list[str] = []
    for name, layer in network.named_modules():
        # An adapter's own layers, as in LoRA, lie inside the layer that it wraps.
        if is_linear(layer) and not (linear and name.startswith(f"{linear[-1]}.")):
            linear.append(name)
    for model, layer in network.named_modules():
        if prefix := getattr(layer, "base_model_prefix", None):
            encoder = f"{model}.{prefix}".lstrip(".")
            places = [place for place, name in enumerate(linear) if is_inside(name, model)]
            names = [linear[place] for place in places]
            ordered = sorted(names, key=lambda name: not is_inside(name, encoder))
            for place, name in zip(places, ordered, strict=True):
                linear[place] = name
    return linear


def _is_sequence_first(layers: dict[str, nn.Module], name: str) -> bool:
    parent = layers[name.rpartition(".")[0]]
    attention = getattr(parent, "self_attn", layers[name])
    return isinstance(attention, nn.MultiheadAttention) and not attention.batch_first
