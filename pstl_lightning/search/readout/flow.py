"""Which layers' outputs reach the fitness without passing through any further weights."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pstl_lightning.networks.taps import is_tap
from pstl_lightning.search.batches import tensors_in
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.trace import map_arguments, returned_tensors

_MOST_BATCHES = 8
"""How many batches are tried while some linear layer has not run, since tasks may take turns."""


@dataclass(frozen=True)
class Flow:
    """What some forward passes showed of the layers that have a matrix of weights."""

    last: list[nn.Module]
    """Those that feed the fitness and no other, in the order in which they ran."""
    inner: set[nn.Module]
    """Those that feed another."""

    @classmethod
    def of(cls, problem: Problem) -> "Flow":
        follower = _Follower()
        layers = [layer for layer in problem.network.modules() if _has_matrix(layer)]
        reached: set[nn.Module] = set()
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(follower.note_layer, with_kwargs=True))
            for batch in islice(problem.train, _MOST_BATCHES):
                with follower:
                    reached |= follower.sources(problem.fitness_of_few(batch))
                if all(layer in follower.ran for layer in layers if isinstance(layer, nn.Linear)):
                    break
        return cls([layer for layer in follower.ran if layer in reached - follower.feeding], follower.feeding)


class _Follower(TorchFunctionMode):
    """Notes, for each tensor, the nearest layers that it comes from."""

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()
        self.ran: dict[nn.Module, None] = {}
        self.feeding: set[nn.Module] = set()

    def sources(self, arguments: Any) -> set[nn.Module]:
        tensors: list[Tensor] = []
        map_arguments(tensors.append, Tensor, arguments)
        return {layer for tensor in tensors for layer in self._sources.get(tensor, ())}

    def note_layer(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.ran[layer] = None
        self.feeding |= self.sources((args, kwargs))
        for tensor in tensors_in(output):
            self._sources[tensor] = {layer}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = [args[0]] if func is Tensor.__setitem__ else returned_tensors(result)
        if written and (sources := self.sources((args, kwargs))):
            for tensor in written:
                self._sources[tensor] = sources
        return result


def _has_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    # A quantised layer's weights are no parameters.
    own = (tensor for name, tensor in layer.named_parameters(recurse=False) if not is_tap(name))
    return hasattr(layer, "in_features") or any(tensor.ndim > 1 for tensor in own)
