"""Running users' code again with chosen outputs at the head, skipping the modules that lead up to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.search.batches import Batch, map_tensors, tensors_in
from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.sandbox import shadowed


class Bypass:
    """Skips nothing until it has been :meth:`learning`.

    The outermost module that returns the head's outputs does not run, and those before it return what they
    returned the first time, while memory allows.
    """

    def __init__(self, problem: Problem, head: Head) -> None:
        self._problem = problem
        self._head = head
        self._outer = head.layer
        self._dtype = torch.float32
        self._earlier: list[nn.Module] = []
        self._remembered: dict[tuple[bool, int], dict[nn.Module, Any]] = {}
        self.room = 0
        """The bytes that remembered results may still take."""

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Find what can be skipped from one forward pass."""
        done: list[nn.Module] = []  # The modules that have returned, but not those inside them.
        entered: list[int] = []
        calls = Counter[nn.Module]()
        outputs: list[Tensor] = []

        def enter(module: nn.Module, _: Any) -> None:
            entered.append(len(done))
            calls[module] += 1

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            before = entered.pop()
            is_head = module is self._head.layer
            if is_head:
                outputs[:] = [output]
                self._dtype = output.dtype
            holds_head = any(own is self._outer for own in done[before:])
            if is_head or (holds_head and outputs and output is outputs[0] and output.ndim == 2):
                self._outer = module
                self._earlier = done[:before]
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
        self._outer = self._head.layer
        self._earlier = []
        self._remembered = {}

    @contextmanager
    def remembering(self, batch: Batch) -> Iterator[None]:
        """Keep what the earlier modules return for a batch."""
        found = self._remembered[batch.validation, batch.index] = {}

        def keep(module: nn.Module, _: Any, output: Any) -> None:
            if 0 < (size := sum(tensor.nbytes for tensor in tensors_in(output))) <= self.room:
                found[module] = map_tensors(torch.clone, output)
                self.room -= size

        with ExitStack() as stack:
            for module in self._earlier:
                stack.enter_context(module.register_forward_hook(keep, prepend=True))
            yield

    @contextmanager
    def giving(self, batch: Batch, outputs: Tensor) -> Iterator[None]:
        """Skip the earlier modules, and have the head give ``outputs`` (rows, outputs)."""
        head = self._head
        with ExitStack() as stack, head.taps.paused() if head.taps else nullcontext():
            for module, output in self._remembered.get((batch.validation, batch.index), {}).items():
                stack.enter_context(shadowed(module, forward=partial(_clone_of, output)))
            if self._outer is not head.layer:
                zeros = torch.zeros_like(outputs, dtype=self._dtype)
                # The head's hooks replace its outputs, so they still run.
                stack.enter_context(shadowed(head.layer, forward=partial(_clone_of, zeros)))
                stack.enter_context(shadowed(self._outer, forward=lambda *_, **__: head.layer(zeros)))
            with head.giving(outputs):
                yield


def _clone_of(output: Any, *_: Any, **__: Any) -> Any:
    return map_tensors(torch.clone, output)
