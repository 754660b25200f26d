"""A forward pass written down as the torch calls that depend on the searched parameters."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

LAYERS = {"linear", "conv1d", "conv2d", "conv3d"}
Values = dict[int, Tensor]
"""Tensors by their slot in a trace."""


class Diverged(Exception):
    """With these values, the code that was traced would have taken another path."""


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a call's arguments."""

    index: int


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Apply ``function`` to each ``kind`` in a torch call's arguments. It runs per call, so it is bare."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_arguments(function, kind, item) for item in value])
    if type(value) is dict:
        return {key: map_arguments(function, kind, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_arguments(function, kind, (value.start, value.stop, value.step)))
    return value


def returned_tensors(result: Any) -> list[Tensor]:
    """Return the tensors in what a torch call returned."""
    if isinstance(result, Tensor):
        return [result]
    return [t for item in result for t in returned_tensors(item)] if isinstance(result, tuple | list) else []


@dataclass(frozen=True, eq=False)
class Call:
    """One torch call."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    writes: bool = False
    """Whether it overwrites its first argument, which is then its only output."""
    answer: int | None = None
    """The truth value or integer that it handed to Python, which may have branched on it."""
    autocast: tuple[str, torch.dtype] | None = None
    """The device type and precision of the autocast region that it ran in."""

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """Return an argument, however it was passed."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def evaluate(self, value: Callable[[int], Tensor]) -> Any:
        """Make the call again, changing none of its inputs."""
        args, kwargs = map_arguments(lambda slot: value(slot.index), Slot, (self.args, self.kwargs))
        with torch.autocast(*self.autocast) if self.autocast else nullcontext():
            if not self.writes:
                return self.function(*args, **kwargs)
            written = args[0].clone()
            self.function(written, *args[1:], **kwargs)
            return written


@dataclass
class Trace:
    """The calls that lead from parameters and constants to the fitness of one batch."""

    calls: list[Call] = field(default_factory=list)
    parameters: dict[str, int] = field(default_factory=dict)
    leaves: Values = field(default_factory=dict)
    """The parameters, and the tensors that do not depend on them."""
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    sizes: dict[int, int] = field(default_factory=dict)
    """The bytes of each call's outputs."""
    result: int = -1
    obstacle: str | None = None
    """Why replaying the calls would not give the fitness, if it would not."""
    branches: bool = False
    """Whether Python branched on a value on the way to the fitness, which only :meth:`run` checks."""

    def producers(self) -> dict[int, Call]:
        """Return the call that fills each slot."""
        return {slot: call for call in self.calls for slot in call.outputs}

    def after(self, slots: Iterable[int]) -> list[Call]:
        """Return the calls that depend on ``slots``, in order."""
        changed, calls = set(slots), []
        for call in self.calls:
            if not changed.isdisjoint(call.inputs):
                changed.update(call.outputs)
                calls.append(call)
        return calls

    def before(self, slots: Iterable[int], known: Iterable[int] = ()) -> list[Call]:
        """Return the calls that it takes to get ``slots`` from the ``known`` ones, in order."""
        known = set(known)
        needed, calls = set(slots) - known, []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.outputs):
                needed.update(slot for slot in call.inputs if slot not in known)
                calls.append(call)
        return calls[::-1]

    def run(self, call: Call, values: Mapping[int, Tensor]) -> Values:
        """Replay a call and return its outputs.

        Raises:
            Diverged: If Python would now see another truth value, integer or shape.
        """
        result = call.evaluate(values.__getitem__)
        tensors = returned_tensors(result)
        if call.answer is not None and result != call.answer:
            raise Diverged
        if [tensor.shape for tensor in tensors] != [self.shapes[slot] for slot in call.outputs]:
            raise Diverged
        return dict(zip(call.outputs, tensors, strict=True))

    def replay(self, calls: list[Call], values: Values, keep: Iterable[int]) -> Values:
        """Run ``calls`` from ``values`` and return the slots in ``keep``, freeing the others early."""
        keep, values = set(keep), self.leaves | values
        for call, spent in zip(calls, last_uses(calls, keep), strict=True):
            values |= self.run(call, values)
            for slot in spent:
                del values[slot]
        return {slot: values[slot] for slot in keep}


def run_call(call: Call, values: Values) -> None:
    """Add a call's outputs to ``values``, without the checks of :meth:`Trace.run`."""
    values.update(zip(call.outputs, returned_tensors(call.evaluate(values.__getitem__)), strict=True))


def last_uses(calls: list[Call], keep: set[int]) -> list[list[int]]:
    """Return, for each call, the slots that no later call reads."""
    last = {slot: position for position, call in enumerate(calls) for slot in (*call.inputs, *call.outputs)}
    spent: list[list[int]] = [[] for _ in calls]
    for slot, position in last.items():
        if slot not in keep:
            spent[position].append(slot)
    return spent
