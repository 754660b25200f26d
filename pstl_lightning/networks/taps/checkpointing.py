"""Gradients through the taps, where gradient checkpointing runs layers again during the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()
_SAME_RESULT = 1e-2
"""A layer that runs again gives its results to within this share, even in half precision."""


def is_in_backward_pass() -> bool:
    """Tell whether autograd is running."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def outside_checkpoints(inputs: Tensor) -> AbstractContextManager[object]:
    """Keep what autograd saves here, since a checkpoint that runs its layers again does not pool again."""
    return _saving_here() if inputs.requires_grad and not torch.compiler.is_compiling() else nullcontext()


@contextmanager
def _saving_here() -> Iterator[None]:
    """Apart from its caller, because torch 2.10 cannot compile it."""
    with ExitStack() as stack:
        with suppress(RuntimeError):  # torch.func allows no such hooks, and so no checkpoints either.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda it: it))
        yield


@dataclass(eq=False)
class Detached:
    """What a tap computed from a layer's inputs while gradients were off."""

    tap: int
    shape: torch.Size
    compute: Callable[[Tensor], Sequence[Any]]
    results: Sequence[Any]
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """By place in ``results``."""


class OwedGradients:
    """A reentrant checkpoint first runs without gradients, so the taps' reach it only when it runs again."""

    def __init__(self) -> None:
        self._owed: list[Detached] = []

    def watch(self, detached: Detached) -> None:
        """Collect the gradients of these results, once a backward pass reaches them."""
        # The hooks hold copies, as a tensor that its own hook holds is never freed.
        copies = [it.detach() if isinstance(it, Tensor) else it for it in detached.results]
        owed = replace(detached, results=copies)
        for place, result in enumerate(detached.results):
            if isinstance(result, Tensor):
                result.requires_grad_().register_hook(partial(self._collect, owed, place))

    def forget(self) -> None:
        """Drop what nothing claimed, because the network itself had turned gradients off."""
        self._owed.clear()

    def pay(self, tap: int, inputs: Tensor) -> None:
        """Add to the gradient of inputs that were computed again. Their values tell which call they are."""
        owed = [it for it in self._owed if it.tap == tap and it.shape == inputs.shape]
        if not (owed and inputs.requires_grad):
            return
        leaf = inputs.detach().requires_grad_()
        with torch.autocast(leaf.device.type, enabled=False):
            again = {it: it.compute(leaf) for it in owed}
        errors = {it: float((again[it][0] - it.results[0]).detach().norm()) for it in owed}
        call = min(owed, key=errors.__getitem__)
        if errors[call] <= _SAME_RESULT * float(call.results[0].norm()):
            results = [again[call][place] for place in call.gradients]
            (extra,) = torch.autograd.grad(results, leaf, list(call.gradients.values()))
            inputs.register_hook(extra.add)
            self._owed.remove(call)

    def _collect(self, owed: Detached, place: int, gradient: Tensor) -> None:
        owed.gradients[place] = gradient
        if owed not in self._owed:
            self._owed.append(owed)
