"""A batch's fitness, or any other result, as a function of the head's outputs, without running the rest."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.networks.taps import Taps
from pstl_lightning.search.batches import Batch, map_tensors, tensors_in
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.recorder import record
from pstl_lightning.search.replay.trace import run_call
from pstl_lightning.search.sandbox import shadowed

Result = Callable[[Batch], Tensor]
OfOutputs = Callable[[Tensor], Tensor]
"""From outputs as (candidates, samples, outputs) to each candidate's result."""


@dataclass(frozen=True)
class Head:
    """A linear output layer, with any taps, and the names under which the search may change them."""

    layer: nn.Module
    outputs: int
    weight: str | None
    bias: str | None
    taps: Taps | None = None
    prefix: str = ""
    """What precedes the names of the taps' parameters."""

    @contextmanager
    def giving(self, outputs: Tensor, keep: Tensor | float = 0.0) -> Iterator[list[Tensor]]:
        """Make the layer give ``outputs`` plus ``keep`` times its own, which go into the yielded list."""
        own: list[Tensor] = []

        def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            output = output.dequantize() if output.is_quantized else output
            own.append(output)
            if len(output) != len(outputs):
                return output
            # Under autocast, what follows takes either precision, and half is too coarse to compare in.
            dtype = torch.float32 if torch.is_autocast_enabled(output.device.type) else output.dtype
            return (output.nan_to_num() * keep + outputs[:, *[None] * (output.ndim - 2)]).to(dtype)

        with self.layer.register_forward_hook(replace):
            yield own

    def trace(
        self, result: Result, batch: Batch, device: torch.device
    ) -> tuple[OfOutputs | None, Tensor, list[Tensor]]:
        """Run a batch. Return its result as a function if it can be replayed, its value and the outputs."""
        leaves = {
            "outputs": torch.zeros(batch.size, self.outputs, device=device),
            "keep": torch.ones((), device=device),
        }
        values: list[Tensor] = []

        def noted(batch: Batch) -> Tensor:
            values.append(result(batch))
            return values[0]

        with self.giving(*leaves.values()) as own:
            trace = record(noted, batch, leaves, idle=True)
        if trace.obstacle is not None or trace.branches:
            return None, values[0], own
        calls, slot = trace.before([trace.result]), trace.parameters["outputs"]
        leaves["keep"].zero_()
        known = {at: trace.leaves[at] for call in calls for at in call.inputs if at in trace.leaves}

        def replay(outputs: Tensor) -> Tensor:
            tensors = known | {slot: outputs}
            for call in calls:
                run_call(call, tensors)
            return tensors[trace.result]

        def each(candidates: Tensor) -> Tensor:
            try:
                results: Tensor = torch.vmap(replay)(candidates)
                return results
            except RuntimeError:  # Not every call has a batched form.
                return torch.stack([replay(outputs) for outputs in candidates])

        return each, values[0], own


class Bypass:
    """Runs users' code again with chosen outputs at the head, skipping the modules that lead up to it.

    The outermost module that returns the head's outputs does not run, and those before it return what they
    returned the first time, while memory allows.
    """

    def __init__(self, problem: Problem, head: Head) -> None:
        self._problem, self._head = problem, head
        self._outer, self._dtype = head.layer, torch.float32
        self._earlier: list[nn.Module] = []
        self._remembered: dict[tuple[bool, int], dict[nn.Module, Any]] = {}
        self.room = 0
        """The bytes that remembered results may still take."""

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Find what can be skipped from one forward pass."""
        done: list[nn.Module] = []  # The modules that have returned, but not those inside them.
        entered: list[tuple[nn.Module, int]] = []
        calls, outputs = Counter[nn.Module](), list[Tensor]()

        def enter(module: nn.Module, _: Any) -> None:
            entered.append((module, len(done)))
            calls[module] += 1

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            before = entered.pop()[1]
            if module is self._head.layer:
                outputs[:], self._dtype = [output], output.dtype
            holds_head = module is self._head.layer or any(own is self._outer for own in done[before:])
            if (
                outputs
                and output is outputs[0]
                and holds_head
                and (output.ndim == 2 or module is self._head.layer)
            ):
                self._outer, self._earlier = module, done[:before]
            done[before:] = [module]

        with ExitStack() as stack:
            for module in self._problem.network.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave))
            yield
        self._earlier = [module for module in self._earlier if calls[module] == 1]

    def forget(self) -> None:
        """Skip nothing from now on."""
        self._outer, self._earlier, self._remembered = self._head.layer, [], {}

    @contextmanager
    def remembering(self, batch: Batch) -> Iterator[None]:
        """Keep what the earlier modules return for a batch."""
        found = self._remembered[batch.held_out, batch.index] = {}

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            if 0 < (size := sum(tensor.nbytes for tensor in tensors_in(output))) <= self.room:
                found[module], self.room = map_tensors(torch.clone, output), self.room - size

        with ExitStack() as stack:
            for module in self._earlier:
                stack.enter_context(module.register_forward_hook(keep, prepend=True))
            yield

    @contextmanager
    def skipping(self, batch: Batch) -> Iterator[None]:
        """Skip the earlier modules. The head's own outputs then mean nothing."""
        with ExitStack() as stack, self._head.taps.paused() if self._head.taps else nullcontext():
            for module, output in self._remembered.get((batch.held_out, batch.index), {}).items():
                stack.enter_context(shadowed(module, forward=partial(_copy_of, output)))
            if self._outer is not self._head.layer:
                zeros = torch.zeros(
                    batch.size, self._head.outputs, dtype=self._dtype, device=self._problem.device
                )
                # The head's hooks may replace its outputs, so they still run.
                stack.enter_context(shadowed(self._head.layer, forward=partial(_copy_of, zeros)))
                stack.enter_context(shadowed(self._outer, forward=lambda *_, **__: self._head.layer(zeros)))
            yield

    def function(self, result: Result, batch: Batch) -> OfOutputs:
        """Return a batch's result as a function that runs users' code once for each candidate."""

        def one(outputs: Tensor) -> Tensor:
            with self._head.giving(outputs):
                return result(batch)

        def each(candidates: Tensor) -> Tensor:
            with self.skipping(batch):
                return torch.stack([one(outputs) for outputs in candidates])

        return each


def _copy_of(output: Any, *_: Any, **__: Any) -> Any:
    return map_tensors(torch.clone, output)
