"""Running users' code many times over without leaving a mark on the network or on the data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.search.batches import Batch, map_tensors
from pstl_lightning.search.randomness import borrowed_streams, reseed


class Sandbox:
    """Keeps a network's modes and buffers, and the global random streams, as they were."""

    def __init__(self, network: nn.Module, seed: int, device: torch.device) -> None:
        self._network, self._seed, self._device = network, seed, device
        self._buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Turn off gradients, dropout and running statistics, and put every mode back afterwards."""
        modes = {module: module.training for module in self._network.modules()}
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in modes
            for name, buffer in module.named_buffers(recurse=False)
            if _is_writable(buffer)
        ]
        self._network.eval()
        # Compiled code ignores new hooks, and cannot be recorded. Nothing is compiled without that import.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        try:
            with eager, torch.no_grad(), borrowed_streams(self._device):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    @contextmanager
    def isolated(self, batch: Batch) -> Iterator[Any]:
        """Lend a batch's data to users' code, which may write to it and to the network's buffers."""
        reseed(self._seed, "fitness", batch.copy, batch.index)
        try:
            yield map_tensors(torch.clone, batch.data)
        finally:
            for module, name, buffer, saved in self._buffers:
                buffer.copy_(saved)
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)


@contextmanager
def shadowed(owner: object, **methods: Any) -> Iterator[None]:
    """Put other functions in place of an object's methods for a while."""
    own = vars(owner)
    before = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(before)


def _is_writable(buffer: Tensor) -> bool:
    if is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    return all(step or size == 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True))
