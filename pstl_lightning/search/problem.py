"""What a strategy is asked to solve: a network, its searched parameters, a fitness and data."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.errors import InputError
from pstl_lightning.search.batches import Batch, Budget, Loader
from pstl_lightning.search.data import SearchData
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.parameters import SearchedParameters
from pstl_lightning.search.sandbox import Sandbox

Fitness = Callable[[Batch], Tensor]
"""One number for a batch, or one per sample. Lower is better."""


class Problem:
    """Brings together the parts that a strategy works with. Use them inside ``scoring()``.

    ``parameters`` holds the weights, ``data`` the batches, ``budget`` the memory, ``ranks`` the processes,
    and ``sandbox`` undoes what users' code does. ``train``, ``trying`` and ``commit`` are theirs, for short.

    Args:
        network: The network. It is changed in place.
        fitness: Called with a batch's data and its index. It enters autocast itself, if it wants that.
        train: The training data.
        validation: Held-out data, if there is any.
        parameters: Name patterns of the parameters to search.
        seed: Decides every random choice.
        incremental: Whether cached activations may be reused.
        cache_bytes: The most that cached batches and activations may take.
        ranks: The processes that share the work.
    """

    def __init__(
        self,
        network: nn.Module,
        fitness: Callable[[Any, int], Any],
        train: Loader,
        validation: Loader | None = None,
        *,
        parameters: str | Sequence[str] | None = None,
        seed: int = 0,
        incremental: bool = True,
        cache_bytes: int = 2**30,
        ranks: Ranks | None = None,
    ) -> None:
        self.network, self._fitness, self.seed, self.incremental = network, fitness, seed, incremental
        self.parameters = SearchedParameters(network, parameters)
        self.trying, self.commit = self.parameters.trying, self.parameters.commit
        self.device = next(iter(self.parameters.values())).device
        self.ranks, self.budget = ranks or Ranks(), Budget(cache_bytes)
        self.sandbox = Sandbox(network, seed, self.device)
        self.scoring = self.sandbox.scoring
        with self.scoring():
            self.data = SearchData(train, validation, seed, self.budget, self.ranks, self.device)
            self.train = self.data.train
            if any(map(is_lazy, (*network.parameters(), *network.buffers()))):
                self.fitness(self.train.first)
                for name in [name for name, tensor in self.parameters.items() if is_lazy(tensor)]:
                    del self.parameters[name]

    def fitness(self, batch: Batch) -> Tensor:
        """Score a batch by a whole forward pass. It sees the same random numbers every time."""
        with self.sandbox.isolated(batch) as data:
            value = self._fitness(data, batch.index)
        try:
            value = value if isinstance(value, Tensor) else torch.tensor(value, device=self.device)
        except (RuntimeError, TypeError, ValueError):
            raise InputError(
                f"The fitness returned {type(value).__name__}, not a tensor. Return the loss from "
                "training_step, or give ParameterSearch a fitness=(module, batch) -> Tensor."
            ) from None
        return value.to(self.device)

    def mean_fitness(self, batches: Iterable[Batch]) -> float:
        """Return the fitness of the current weights, with each sample counted once."""
        totals, sizes = zip(
            *((total(self.fitness(batch), batch), batch.size) for batch in batches), strict=True
        )
        return float(torch.stack(totals).sum()) / int(sum(sizes))


def total(value: Tensor, batch: Batch) -> Tensor:
    """Return a batch's fitness summed over its samples, in a precision at which order does not matter."""
    precise = torch.float32 if value.device.type == "mps" else torch.float64
    return value.to(precise).mean() * batch.size
