"""What a strategy is asked to solve: a network, its searched parameters, a fitness and data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.errors import InputError
from pstl_lightning.search.batches import Batch, Batches, Budget, Loader, map_tensors
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.parameters import connection_masks, select_parameters
from pstl_lightning.search.randomness import borrowed_streams, reseed

Fitness = Callable[[Batch], Tensor]
"""One number for a batch, or one per sample. Lower is better."""


class Problem:
    """A network to adapt. Call its methods, and a strategy's, inside :meth:`scoring`.

    Args:
        network: The network. It is changed in place.
        fitness: Called with a batch's data and its index. It enters autocast itself, if it wants that.
        train: The training data.
        validation: Held-out data, if there is any.
        parameters: Name patterns of the parameters to search.
        seed: Decides every random choice.
        incremental: Whether cached activations may be reused.
        cache_bytes: The most that cached batches and activations may take.
        ranks: The processes that share the candidates.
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
        self.network, self.seed, self.incremental = network, seed, incremental
        self.parameters = select_parameters(network, parameters)
        self.masks = connection_masks(network, self.parameters)
        self.device = next(iter(self.parameters.values())).device
        self.ranks = ranks or Ranks()
        self.budget = Budget(cache_bytes)
        self.originals: dict[str, Tensor] = {}
        """The first values of the parameters that the search has changed."""
        self._fitness, self._train, self._validation = fitness, train, validation
        self._buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        # Half the budget at most, so that large data still leaves room for activations.
        for_data = Budget(cache_bytes // 2)
        with self.scoring():
            self.train = self._load(train, for_data, "training")
        self.budget.take(cache_bytes // 2 - for_data.left)
        if not self.train.count:
            raise InputError("The training loader gave no batch. Give the search at least one sample.")
        if any(map(is_lazy, (*network.parameters(), *network.buffers()))):
            with self.scoring():
                self.fitness(self.train.first)
            self.parameters = {name: p for name, p in self.parameters.items() if not is_lazy(p)}

    def _load(self, loader: Loader, budget: Budget, kind: str) -> Batches:
        batches = Batches(self._seeded(loader), budget)
        if not self.ranks.agree(batches.checksum, self.device):
            raise InputError(
                f"The ranks hold different {kind} data. The search shares candidates, not samples: "
                "give every rank the whole data set, with the same split."
            )
        return batches

    def validation(self) -> Batches | None:
        """Load the held-out data."""
        batches = self._load(self._validation, self.budget, "validation") if self._validation else None
        return batches if batches and batches.count else None

    def augmented(self, copy: int) -> Iterator[Batch]:
        """Stream one copy of the training data. Copy 0 is :attr:`train`."""
        if copy == 0:
            return iter(self.train)
        return (Batch.of(data, index, copy) for index, data in enumerate(self._seeded(self._train)(copy)))

    def _seeded(self, loader: Loader) -> Loader:
        def load(copy: int) -> Iterator[Any]:
            reseed(self.seed, "copy", copy)
            for index, data in enumerate(loader(copy)):
                yield data
                # The consumer may have drawn numbers since, and which ones depends on its candidates.
                reseed(self.seed, "copy", copy, index)

        return load

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Turn off gradients, dropout and running statistics, and put every mode back afterwards."""
        modes = {module: module.training for module in self.network.modules()}
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in modes
            for name, buffer in module.named_buffers(recurse=False)
            if _is_writable(buffer)
        ]
        self.network.eval()
        try:
            with torch.no_grad(), borrowed_streams(self.device):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def fitness(self, batch: Batch) -> Tensor:
        """Score a batch by a whole forward pass. It sees the same random numbers every time."""
        with self.isolated(batch) as data:
            value = self._fitness(data, batch.index)
        try:
            value = value if isinstance(value, Tensor) else torch.tensor(value, device=self.device)
        except (RuntimeError, TypeError, ValueError):
            raise InputError(
                f"The fitness returned {type(value).__name__}, not a tensor. Return the loss from "
                "training_step, or give ParameterSearch a fitness=(module, batch) -> Tensor."
            ) from None
        return value.to(self.device)

    @contextmanager
    def isolated(self, batch: Batch) -> Iterator[Any]:
        """Lend a batch's data to users' code, which may write to it and to the network's buffers."""
        reseed(self.seed, "fitness", batch.copy, batch.index)
        try:
            yield map_tensors(torch.clone, batch.data)
        finally:
            for module, name, buffer, saved in self._buffers:
                buffer.copy_(saved)
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)

    def mean_fitness(self, batches: Iterable[Batch]) -> float:
        """Return the fitness of the current weights, with each sample counted once."""
        totals, sizes = zip(
            *((total(self.fitness(batch), batch), batch.size) for batch in batches), strict=True
        )
        return float(torch.stack(totals).sum()) / int(sum(sizes))

    def weights(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return copies of some parameters."""
        return {name: self.parameters[name].detach().clone() for name in names}

    def commit(self, weights: Mapping[str, Tensor]) -> None:
        """Set some parameters for good, except where connections are absent."""
        self.originals |= self.weights(name for name in weights if name not in self.originals)
        self._assign(weights)

    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            parameter = self.parameters[name]
            parameter.copy_(torch.where(self.masks[name], value, parameter) if name in self.masks else value)

    @contextmanager
    def trying(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Set some parameters, and copy the old values back afterwards: undoing by arithmetic drifts."""
        saved = self.weights(weights)
        try:
            self._assign(weights)
            yield
        finally:
            for name, value in saved.items():
                self.parameters[name].copy_(value)


def _is_writable(buffer: Tensor) -> bool:
    if is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    return all(step or size == 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True))


def total(value: Tensor, batch: Batch) -> Tensor:
    """Return a batch's fitness summed over its samples, in a precision at which order does not matter."""
    precise = torch.float32 if value.device.type == "mps" else torch.float64
    return value.to(precise).mean() * batch.size
