"""Which layer of a network is its head, and which layers are tapped."""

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
    taps: list[Tap] = []
    norms: list[Tap] = []
    for name, layer in layers.items():
        if name == head or name.startswith(f"{head}."):
            continue
        sequence_first = _is_sequence_first(layers, name)
        kind = type(layer).__name__
        is_norm = kind.removesuffix("2d").endswith(("LayerNorm", "RMSNorm"))
        if is_linear(layer) or hasattr(layer, "nx"):  # GPT-2's linear layers call their width nx.
            taps.append(Tap(name, getattr(layer, "in_features", None) or layer.nx, -1, sequence_first))
        elif isinstance(layer, nn.MultiheadAttention):
            taps.append(Tap(name, layer.embed_dim, -1, sequence_first))
        elif hasattr(layer, "kernel_size") and getattr(layer, "in_channels", 0) > _MOST_PIXEL_CHANNELS:
            taps.append(Tap(name, layer.in_channels, 1, sequence_first))
        elif is_norm and getattr(layer, "weight", None) is not None:
            axis = 1 if kind.endswith("2d") else -1
            norms.append(
                Tap(name, layer.weight.shape[-1], axis, sequence_first, final=True, reads_output=True)
            )
    last = Tap(head, layers[head].in_features, -1, _is_sequence_first(layers, head), final=True)
    return [*taps, *norms[-1:], last]


def _linear_layers(network: nn.Module) -> list[str]:
    linear: list[str] = []
    for name, layer in network.named_modules():
        # An adapter's own layers, as in LoRA, lie inside the layer that it wraps.
        if is_linear(layer) and not (linear and name.startswith(f"{linear[-1]}.")):
            linear.append(name)
    return linear


def _is_sequence_first(layers: dict[str, nn.Module], name: str) -> bool:
    parent = layers[name.rpartition(".")[0]]
    attention = getattr(parent, "self_attn", layers[name])
    return isinstance(attention, nn.MultiheadAttention) and not attention.batch_first
