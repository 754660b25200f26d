"""Recording a trace from unchanged code, and finding out whether it can be trusted."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pstl_lightning.search.batches import Batch
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.randomness import generator, stream_states
from pstl_lightning.search.replay.pooling import max_pool2d
from pstl_lightning.search.replay.trace import Call, Diverged, Slot, Trace, map_arguments, returned_tensors

_ABOUT_FORM = {"__get__", "__len__", "__hash__", "dim", "size", "numel", "stride", "ndimension", "nelement"}
_ABOUT_FORM |= {"element_size", "is_contiguous", "is_complex", "is_floating_point", "get_device"}
_ABOUT_FORM |= {"__repr__", "__format__", "result_type"}
_WRITING = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__", "__imod__"}
_WRITING |= {"__ipow__", "__iand__", "__ior__", "__ixor__", "__setitem__"}


class _Number(float):
    """A number taken from a tensor. Logging it is harmless, but comparing it may steer the code."""

    on_compare: Callable[[], None]

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def _watch(comparison: str) -> None:
    def compare(number: _Number, *other: object) -> Any:
        number.on_compare()
        return getattr(float, comparison)(number, *other)

    setattr(_Number, comparison, compare)


for _comparison in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "__bool__"):
    _watch(_comparison)


class _Recorder(TorchFunctionMode):
    """Writes down the calls that depend on ``parameters``. It keeps no activation alive."""

    def __init__(self, parameters: Mapping[str, Tensor], idle: bool) -> None:
        super().__init__()
        self._awaited = {id(tensor) for tensor in parameters.values()} if idle else None
        self.trace = Trace()
        self.hazards: list[tuple[int, str]] = []
        """What a replay would miss, each with the number of calls that came before it."""
        self._numbers = count()
        self._live = WeakIdKeyDictionary()
        self._constants: dict[int, int] = {}
        self._written: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        for name, tensor in parameters.items():
            self.trace.parameters[name] = self._live[tensor] = self._add_leaf(tensor)

    def slot_of(self, tensor: Tensor) -> int | None:
        """Return the slot of a tensor that depends on the parameters."""
        slot: int | None = self._live.get(tensor)
        return slot

    def _add_leaf(self, tensor: Tensor) -> int:
        slot = next(self._numbers)
        self.trace.leaves[slot], self.trace.shapes[slot] = tensor, tuple(tensor.shape)
        return slot

    def _stand_in(self, tensor: Tensor) -> Slot:
        slot = self.slot_of(tensor)
        if slot is None and (slot := self._constants.get(id(tensor))) is None:
            slot = self._constants[id(tensor)] = self._add_leaf(tensor)
        return Slot(slot)

    def _hazard(self, what: str) -> None:
        self.hazards.append((len(self.trace.calls), what))

    def _save_constants(self, written: Tensor) -> None:
        for key, slot in list(self._constants.items()):
            if _memory(self.trace.leaves[slot]) is _memory(written):
                self.trace.leaves[slot] = self.trace.leaves[slot].clone()
                del self._constants[key]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._awaited is not None:
            if self._awaited.isdisjoint(map(id, args)):
                return func(*args, **(kwargs or {}))
            self._awaited = None
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        tensors: list[Tensor] = []
        map_arguments(tensors.append, Tensor, (args, kwargs))
        if name not in _ABOUT_FORM:
            for tensor in tensors:
                if (self.slot_of(tensor) or 0) < self._written.get(_memory(tensor), 0):
                    self._hazard("it reads a tensor that was changed through another view")
        writes = bool(args) and isinstance(args[0], Tensor) and _writes(name, kwargs)
        if all(self.slot_of(tensor) is None for tensor in tensors):
            if writes:
                self._save_constants(args[0])
            return func(*args, **kwargs)

        stand_args, stand_kwargs = map_arguments(self._stand_in, Tensor, (args, kwargs))
        inputs = tuple(self._stand_in(tensor).index for tensor in tensors)
        if writes:
            self._save_constants(args[0])
        if kwargs.get("out") is not None or (writes and inputs[0] in self.trace.parameters.values()):
            self._hazard("it writes to a parameter or to an `out` argument")
        result = func(*args, **kwargs)
        outputs = [args[0]] if writes else returned_tensors(result)
        if not outputs and (name in _ABOUT_FORM or result is None):
            return result
        if not outputs and not isinstance(result, int):
            return self._escape(name, result)
        unchanged = len(outputs) == 1 and outputs[0] is tensors[0] and not writes
        if unchanged and self.slot_of(tensors[0]) is not None:
            return result  # such as dropout in eval mode
        slots = tuple(self._add_output(tensor) for tensor in outputs)
        if writes:
            self._written[_memory(args[0])] = slots[0]
        if writes and stand_kwargs.get("inplace"):
            stand_kwargs["inplace"] = writes = False
        answer, device = None if outputs else result, tensors[0].device.type
        autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
        function = max_pool2d if func is F.max_pool2d else func
        self.trace.calls.append(
            Call(function, name, stand_args, stand_kwargs, inputs, slots, writes, answer, autocast)
        )
        return result

    def _add_output(self, tensor: Tensor) -> int:
        slot = self._live[tensor] = next(self._numbers)
        self.trace.shapes[slot] = tuple(tensor.shape)
        self.trace.sizes[slot] = _held_bytes(tensor)
        return slot

    def _escape(self, name: str, result: Any) -> Any:
        if name != "item" or not isinstance(result, float):
            self._hazard(f"its values leave torch through {name}()")
            return result
        number = _Number(result)  # the user may keep it, so it must not keep the trace
        number.on_compare = partial(self.hazards.append, (0, "it branches on a value taken by item()"))
        return number


def _writes(name: str, kwargs: Mapping[str, Any]) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return in_place or name in _WRITING or bool(kwargs.get("inplace"))


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else _Recorder


def _held_bytes(tensor: Tensor) -> int:
    """A view holds all the memory of the tensor that it was taken from."""
    return _memory(tensor).nbytes() if tensor.layout == torch.strided else tensor.numel() * tensor.itemsize


def record(fitness: Fitness, batch: Batch, parameters: Mapping[str, Tensor], idle: bool = False) -> Trace:
    """Run the fitness once and return its trace. Use :class:`Tracer` for one that is checked.

    With ``idle``, calls cost next to nothing until one has a parameter as a positional argument.
    """
    recorder = _Recorder(parameters, idle)
    with recorder:
        value = fitness(batch)
    trace, result = recorder.trace, recorder.slot_of(value)
    if result is None or result not in trace.producers():
        trace.obstacle = "the fitness is computed outside torch"
        return trace
    trace.result = result
    end = trace.calls.index(trace.producers()[result]) + 1
    trace.obstacle = next((what for position, what in recorder.hazards if position < end), None)
    trace.branches = any(call.answer is not None for call in trace.calls[:end])
    # What follows the fitness is logging, and matters only where Python branched on it.
    guards = [call for call in trace.calls[end:] if call.answer is not None]
    needed = {*guards, *trace.before(slot for guard in guards for slot in guard.inputs)}
    trace.calls = [call for position, call in enumerate(trace.calls) if position < end or call in needed]
    read = {slot for call in trace.calls for slot in call.inputs} | set(trace.parameters.values())
    trace.leaves = {slot: tensor for slot, tensor in trace.leaves.items() if slot in read}
    for slot in trace.leaves.keys() - trace.parameters.values():
        # Such as one token of a sequence, which would keep all the others.
        if _held_bytes(leaf := trace.leaves[slot]) > 2 * leaf.numel() * leaf.itemsize:
            trace.leaves[slot] = leaf.clone()
    return trace


class Tracer:
    """Records traces, and tests each new form of trace against the real code under other weights."""

    def __init__(self, problem: Problem, fitness: Fitness, names: Iterable[str]) -> None:
        self._problem, self._fitness = problem, fitness
        self._parameters = {name: problem.parameters[name] for name in names}
        self._verdicts: dict[tuple[str, ...], str | None] = {}
        self.failed = False
        """Whether any trace had an obstacle."""

    def __call__(self, batch: Batch) -> Trace:
        """Return a batch's trace, with its ``obstacle`` set unless it passed."""
        trace = record(self._fitness, batch, self._parameters)
        if trace.obstacle is None:
            form = tuple(call.name for call in trace.calls)
            if form not in self._verdicts:
                self._verdicts[form] = self._test(trace, batch)
            trace.obstacle = self._verdicts[form]
        self.failed |= trace.obstacle is not None
        return trace

    def _test(self, trace: Trace, batch: Batch) -> str | None:
        random, shaken = generator(self._problem.seed, "shake"), {}
        for name, tensor in self._parameters.items():
            noise = torch.randn(tensor.shape, generator=random).to(tensor)
            shaken[name] = tensor + noise * (0.1 * tensor.abs().mean() + 1e-3)
        with self._problem.trying(shaken):
            expected, streams = self._fitness(batch), stream_states(self._problem.device)
            try:
                replayed = trace.replay(trace.before([trace.result]), {}, [trace.result])[trace.result]
            except Diverged:
                return "its shapes depend on the weights"
        if not streams.equal(stream_states(self._problem.device)):
            return "it draws random numbers"
        same = replayed.shape == expected.shape and torch.allclose(replayed, expected, rtol=1e-5, atol=1e-7)
        return None if same else "part of it runs where torch calls cannot be seen"
