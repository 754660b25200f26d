"""One batch's cached activations, and a mutation scored from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pstl_lightning.search.greedy import channel_updates
from pstl_lightning.search.greedy.channel_updates import Channels
from pstl_lightning.search.greedy.mutation import Mutation
from pstl_lightning.search.replay.trace import Call, Slot, Trace, Values, last_uses

_LOSSES = {"cross_entropy", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "abs", "square"}
_LOSSES |= {"binary_cross_entropy", "binary_cross_entropy_with_logits", "ne", "__ne__"}
_SIGN_KEEPING = {"mean", "sum", "sqrt", "float", "double", "to", "detach", "add", "mul", "div"}


def never_negative(trace: Trace) -> bool:
    """Tell whether the trace shows that its fitness cannot be negative, whatever the weights."""
    producers, seen = trace.producers(), set()
    pending: list[object] = [Slot(trace.result)]
    while pending:
        value = pending.pop()
        if isinstance(value, int | float) and value < 0:
            return False
        if isinstance(value, Slot) and value not in seen:
            seen.add(value)
            if (operands := _sign_rests_on(value.index, trace, producers)) is None:
                return False
            pending += operands
    return True


def _sign_rests_on(slot: int, trace: Trace, producers: dict[int, Call]) -> tuple[object, ...] | None:
    """Return the values that keep a slot from being negative if they are not, or None if none can."""
    if (call := producers.get(slot)) is None:
        return () if slot not in trace.parameters.values() and (trace.leaves[slot] >= 0).all() else None
    if call.name == "nll_loss":
        source = producers.get(call.inputs[0])
        return (call.argument(2, "weight"),) if source and source.name == "log_softmax" else None
    if call.name in _LOSSES:
        return () if _is_plain(call, trace) else None
    if call.name in ("pow", "__pow__"):
        return () if call.argument(1, "exponent") == 2 else None
    if call.name in ("add", "mul", "div"):
        return *call.args, *call.kwargs.values()
    return call.args[:1] if call.name in _SIGN_KEEPING else None


def _is_plain(loss: Call, trace: Trace) -> bool:
    """Soft targets outside 0..1 and negative weights can make an entropy negative."""
    for slot in loss.inputs[1:]:
        tensor, is_target = trace.leaves.get(slot), slot == loss.inputs[1]
        if is_target and "entropy" not in loss.name:
            continue
        if tensor is None:
            return False
        if tensor.is_floating_point() and bool((tensor < 0).any() or (is_target and (tensor > 1).any())):
            return False
    return True


def worth_keeping(trace: Trace) -> list[int]:
    """Return the slots that some mutation reads from the cache, smallest first: those save most per byte."""
    depends = {slot: frozenset([slot]) for slot in trace.parameters.values()}
    slots = set()
    for call in trace.calls:
        every = frozenset().union(*(depends.get(slot, ()) for slot in call.inputs))
        depends |= dict.fromkeys(call.outputs, every)
        slots |= {slot for slot in call.inputs if slot in trace.sizes and depends[slot] != every}
        if channel_updates.is_layer(trace, call):
            slots.update(call.outputs)
    return sorted(slots, key=lambda slot: (trace.sizes[slot], -slot))


@dataclass(frozen=True)
class _Plan:
    """What to run when one parameter changes."""

    calls: list[Call]
    spent: list[list[int]]
    changed: frozenset[int]
    reads: frozenset[int]
    """The slots that the calls read and the parameter does not change."""


class ActivationCache:
    """The values in the slots ``keep`` of a trace, under the parent's weights."""

    def __init__(self, trace: Trace, keep: list[int]) -> None:
        self.trace, self._keep = trace, [*keep, trace.result]
        self._values: Values = {}
        self._sums: Values = {}
        self._plans: dict[str, _Plan] = {}
        self._stale = trace.calls
        self._patch: tuple[int, Tensor] | None = None
        """If only one filter of the first stale call has changed: that filter, and the old output."""
        # In half precision, another order of arithmetic would differ by more than a winner's margin.
        self._full_precision = not any(call.autocast for call in trace.calls)

    def _plan(self, name: str) -> _Plan:
        if name not in self._plans:
            slot = self.trace.parameters[name]
            calls = self.trace.after([slot])
            changed = frozenset([slot, *(output for call in calls for output in call.outputs)])
            reads = frozenset(slot for call in calls for slot in call.inputs) - changed
            self._plans[name] = _Plan(calls, last_uses(calls, {self.trace.result}), changed, reads)
        return self._plans[name]

    def _unchanged(self, slots: frozenset[int]) -> Values:
        known = self.trace.leaves | self._values
        if slots <= known.keys():
            return known
        return known | self.trace.replay(self.trace.before(slots, known), self._values, slots)

    def invalidate(self, name: str, chosen: int | None = None) -> None:
        """Note that a parameter, or one filter of it, changed. Call :meth:`update` before the next use."""
        plan, self._patch = self._plan(name), None
        if chosen is not None and not self._stale and plan.calls:
            first = plan.calls[0]
            changed = [slot in plan.changed for slot in first.inputs]
            as_weight = changed in ([False, True], [False, True, False])
            if as_weight and channel_updates.is_layer(self.trace, first) and first.outputs[0] in self._values:
                self._patch = chosen, self._values[first.outputs[0]]
        self._values = {slot: value for slot, value in self._values.items() if slot not in plan.changed}
        self._sums = {slot: value for slot, value in self._sums.items() if slot not in plan.changed}
        stale = {*self._stale, *plan.calls}
        self._stale = [call for call in self.trace.calls if call in stale]

    def update(self) -> Tensor:
        """Recompute what is stale, by the plain calls so that no rounding builds up; return the fitness."""
        if self._patch is not None:
            (chosen, before), call, self._patch = self._patch, self._stale[0], None
            inputs = self._unchanged(frozenset(call.inputs))
            after = channel_updates.patched_output(call, chosen, inputs, before)
            if after is not None:
                self._values[call.outputs[0]], self._stale = after, self._stale[1:]
        if self._stale:
            made = {slot for call in self._stale for slot in call.outputs}
            known = self._unchanged(frozenset(slot for call in self._stale for slot in call.inputs) - made)
            self._values |= self.trace.replay(self._stale, known, made.intersection(self._keep))
            self._stale = []
        return self._values[self.trace.result]

    def fitness(self, mutation: Mutation, mutated: Tensor) -> Tensor:
        """Return the batch's fitness with ``mutated`` in place of the mutation's tensor."""
        trace, plan = self.trace, self._plan(mutation.tensor)
        cached = self._unchanged(plan.reads)
        slot = trace.parameters[mutation.tensor]
        values, partial = cached | {slot: mutated}, dict[int, Channels]()
        weights = {slot}  # the mutated tensor, and its product with a mask
        exact = self._full_precision and mutated.dtype in (torch.float32, torch.float64)

        for call, spent in zip(plan.calls, plan.spent, strict=True):
            changed = [slot for slot in call.inputs if slot in plan.changed]
            output = None
            if len(changed) == 1 and changed[0] in weights and exact:
                if call.name == "mul" and all(trace.shapes[slot] == mutated.shape for slot in call.inputs):
                    weights.update(call.outputs)
                elif changed[0] != call.inputs[0] and call.outputs:
                    output = channel_updates.mutated_output(trace, call, mutation, values, cached, self._sums)
            elif any(slot in partial for slot in changed):
                output = self._continue(call, changed, partial, values, cached)
            if output is None and exact:
                output = channel_updates.unpadded_output(trace, call, values)
            if output is None:
                values |= trace.run(call, values)
            elif isinstance(output, Channels):
                partial[call.outputs[0]] = output
            else:
                values[call.outputs[0]] = output
            for slot in spent:
                values.pop(slot, None)
        result = trace.result
        return partial[result].over(cached[result]) if result in partial else values[result]

    def _continue(
        self, call: Call, changed: list[int], partial: dict[int, Channels], values: Values, cached: Values
    ) -> Channels | Tensor | None:
        """Pass changed channels through a call, or else make its inputs whole and return None."""
        runs = {slot: partial[slot] for slot in changed if slot in partial}
        if changed == [call.inputs[0]] or (len(changed) == 1 and call.name != "batch_norm"):
            if channel_updates.carries_channels(self.trace, call):
                return channel_updates.carry(call, runs, values)
            ready = call.inputs[0] in cached and bool(call.outputs) and call.outputs[0] in cached
            if ready and changed[0] == call.inputs[0] and channel_updates.is_layer(self.trace, call):
                return channel_updates.absorb(call, runs[changed[0]], values, cached)
        whole = self._unchanged(frozenset(runs))
        for slot in runs:
            values[slot] = partial.pop(slot).over(whole[slot])
        return None
