"""Arithmetic that gets a mutated layer's effect from cached values instead of running the layer again.

A filter mutation changes one channel. That channel is carried alone through the calls that treat channels
separately, and the next layer adds only the difference that it makes. One scalar on a filter or a layer is a
rescaling or a rank-one change of its cached output.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.search.greedy.mutation import Mutation
from pstl_lightning.search.replay.trace import LAYERS, Call, Slot, Trace, Values

_ELEMENTWISE = {"relu", "relu_", "relu6", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid", "hardswish"}
_ELEMENTWISE |= {"hardtanh", "mish", "add", "add_", "__iadd__", "contiguous", "clone"}
_POOLING = {f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)}
_FLATTENING = {"flatten", "view", "reshape"}
_BLOCK = 8


@dataclass(frozen=True)
class Channels:
    """A tensor that equals its cached value except in a run of channels, along axis 1."""

    start: int
    values: Tensor

    def of(self, tensor: Tensor, axis: int = 1) -> Tensor:
        """Return the same run of another tensor."""
        return tensor.narrow(axis, self.start, self.values.shape[1])

    def over(self, cached: Tensor) -> Tensor:
        """Return the whole tensor."""
        whole = cached.clone()
        self.of(whole).copy_(self.values)
        return whole


def is_layer(trace: Trace, call: Call) -> bool:
    """Tell whether a call is a linear map with channels on axis 1, each output seeing every input."""
    if call.name not in LAYERS or len(call.args) < 2 or call.argument(6, "groups", 1) != 1:
        return False
    weight, bias = trace.shapes[call.args[1].index], call.argument(2, "bias")
    if isinstance(bias, Slot) and trace.shapes[bias.index] != weight[:1]:
        return False
    return len(trace.shapes[call.args[0].index]) == len(weight) > 1


def _is_norm(call: Call) -> bool:
    return call.name == "batch_norm" and not call.argument(5, "training", False)


def carries_channels(trace: Trace, call: Call) -> bool:
    """Tell whether each channel of a call's output depends only on the same channel of its inputs."""
    if len(call.outputs) != 1:
        return False
    given, made = trace.shapes[call.inputs[0]], trace.shapes[call.outputs[0]]
    if call.name in _FLATTENING:
        return len(given) > 1 and made == (given[0], prod(given[1:]))
    if call.name in _POOLING:
        return len(given) == int(call.name[-2]) + 2
    same_shapes = len(made) > 1 and all(trace.shapes[slot] == made for slot in call.inputs)
    return _is_norm(call) or (call.name in _ELEMENTWISE and same_shapes)


def carry(call: Call, changed: Mapping[int, Channels], values: Mapping[int, Tensor]) -> Channels:
    """Run a call for which :func:`carries_channels` holds on the changed channels alone."""
    run = next(iter(changed.values()))
    if call.name in _FLATTENING:
        return Channels(run.start * prod(run.values.shape[2:]), run.values.flatten(1))

    def value(slot: int) -> Tensor:
        return (
            changed[slot].values if slot in changed else run.of(values[slot], min(values[slot].ndim - 1, 1))
        )

    return Channels(run.start, call.evaluate(value))


def _product(call: Call, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    kwargs = {key: value for key, value in call.kwargs.items() if key != "bias"}
    result: Tensor = call.function(inputs, weight, bias, *call.args[3:], **kwargs)
    return result


def _bias(call: Call, values: Mapping[int, Tensor]) -> Tensor | None:
    slot = call.argument(2, "bias")
    return values[slot.index] if isinstance(slot, Slot) else None


def absorb(
    call: Call, changed: Channels, values: Mapping[int, Tensor], cached: Mapping[int, Tensor]
) -> Tensor:
    """Return a layer's output when only some channels of its input differ from the cached ones."""
    difference = changed.values - changed.of(cached[call.inputs[0]])
    added = _product(call, difference, changed.of(values[call.args[1].index]))
    before = cached[call.outputs[0]]
    # A sum has its first term's memory layout, and a later view may rely on the cached one.
    return added.add_(before) if added.stride() == before.stride() else before + added


def unpadded_output(trace: Trace, call: Call, values: Mapping[int, Tensor]) -> Tensor | None:
    """Return the output of a padded convolution that has one position, from the weights that see no padding.

    Deep networks end in such layers on small images, and eight ninths of a 3x3 filter then multiply zeros.
    """
    if call.name != "conv2d" or trace.shapes[call.outputs[0]][2:] != (1, 1) or not is_layer(trace, call):
        return None
    padding = call.argument(4, "padding", 0)
    if not isinstance(padding, tuple) or len(padding) != 2 or call.argument(5, "dilation", 1) != (1, 1):
        return None
    inputs, weight = values[call.args[0].index], values[call.args[1].index]
    weight = weight[:, :, padding[0] :, padding[1] :][:, :, : inputs.shape[2], : inputs.shape[3]]
    inputs = inputs[:, :, : weight.shape[2], : weight.shape[3]]
    return F.linear(inputs.flatten(1), weight.flatten(1).contiguous(), _bias(call, values))[..., None, None]


def mutated_output(
    trace: Trace, call: Call, mutation: Mutation, values: Mapping[int, Tensor], cached: Values, sums: Values
) -> Channels | Tensor | None:
    """Return the output of a call whose only changed input is the mutated tensor, if there is a short way.

    ``sums`` holds, by output slot, what a filter of ones gives for the layer's input. It is added to here.
    """
    inputs, output, chosen = values[call.inputs[0]], call.outputs[0], mutation.filter
    if _is_norm(call) and chosen is not None:
        return carry(call, {call.inputs[0]: Channels(chosen, inputs.narrow(1, chosen, 1))}, values)
    if not is_layer(trace, call):
        return None
    part = slice(None) if chosen is None else slice(chosen, chosen + 1)
    weight, bias = values[call.args[1].index], _bias(call, values)
    bias = None if bias is None else bias[part]
    masked = call.args[1].index != trace.parameters[mutation.tensor]
    if output not in cached or mutation.draws == "weight" or masked:
        return None if chosen is None else Channels(chosen, _product(call, inputs, weight[part], bias))

    before = cached[output][:, part]
    if mutation.operation in ("add", "subtract"):
        if output not in sums:
            total = inputs.sum(1, keepdim=True)
            sums[output] = _product(call, total, torch.ones_like(weight[:1, :1]))
        after = before.add(sums[output], alpha=mutation.scalar * (1 if mutation.operation == "add" else -1))
    else:
        factor = mutation.scalar if mutation.operation == "multiply" else 1 / mutation.scalar
        after = before * factor
        if bias is not None:
            after += (bias * (1 - factor)).view(-1, *[1] * (before.ndim - 2))
    return after if chosen is None else Channels(chosen, after)


def patched_output(call: Call, chosen: int, values: Mapping[int, Tensor], before: Tensor) -> Tensor | None:
    """Return a convolution's output after one filter changed, if that gives the bits of the whole call.

    The filter runs with its neighbours. Their outputs are known, so they show whether it rounds the same.
    """
    start = chosen // _BLOCK * _BLOCK
    block, weight, bias = slice(start, start + _BLOCK), values[call.args[1].index], _bias(call, values)
    if call.name == "linear" or call.autocast or not before.is_cpu or len(weight) % _BLOCK:
        return None
    fresh = _product(call, values[call.inputs[0]], weight[block], None if bias is None else bias[block])
    after = Channels(chosen, fresh.narrow(1, chosen - start, 1)).over(before)
    return after if after[:, block].equal(fresh) else None
