"""What a strategy is asked to solve: a network, its searched parameters, a fitness and data."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.readout import Targets
from pstl_lightning.search.batches import Batch, Batches, Budget, Loader
from pstl_lightning.search.data import SearchData
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.origins import Origins
from pstl_lightning.search.parameters import SearchedParameters
from pstl_lightning.search.sandbox import Sandbox

log = logging.getLogger(__name__)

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
        exhaustive: Whether all that they match must move. By default they only limit what may.
        seed: Decides every random choice.
        incremental: Whether cached activations may be reused.
        cache_bytes: The most that cached batches and activations may take.
        ranks: The processes that share the work.
        targets: From a batch's data to what the head should give, for a fitness that is their usual loss.
        origins: Which items of the data set the training samples are.
    """

    def __init__(
        self,
        network: nn.Module,
        fitness: Callable[[Any, int], Any],
        train: Loader,
        validation: Loader | None = None,
        *,
        parameters: str | Sequence[str] | None = None,
        exhaustive: bool = False,
        seed: int = 0,
        incremental: bool = True,
        cache_bytes: int = 2**30,
        ranks: Ranks | None = None,
        targets: Callable[[Any], Targets | None] | None = None,
        origins: Origins | None = None,
    ) -> None:
        self.network, self._fitness, self.seed, self.incremental = network, fitness, seed, incremental
        self.parameters = SearchedParameters(network, parameters)
        self.exhaustive = exhaustive
        self.targets = targets
        self.origins = origins
        self.trying, self.commit = self.parameters.trying, self.parameters.commit
        self.device = next(iter(self.parameters.values())).device
        self.ranks, self.budget = ranks or Ranks(), Budget(cache_bytes)
        self.notes: list[str] = []
        self.sandbox = Sandbox(network, seed, self.device)
        self.scoring = self.sandbox.scoring
        with self.scoring():
            self.data = SearchData(train, validation, seed, self.budget, self.ranks)
            self.train = self.data.train
            if any(map(is_lazy, (*network.parameters(), *network.buffers()))):
                self.fitness(self.train.first)
                for name in [name for name, tensor in self.parameters.items() if is_lazy(tensor)]:
                    del self.parameters[name]

    def fitness(self, batch: Batch) -> Tensor:
        """Score a batch by a whole forward pass. It sees the same random numbers every time."""
        with self.sandbox.isolated(batch) as data:
            value = self._fitness(data, batch.index)
        if value is None and self.train.count > 1:  # A step may skip a batch.
            value = torch.nan
        return self._as_tensor(value)

    def fitness_of_few(self, batch: Batch) -> Tensor:
        """Score a batch's first two samples, or all of it if users' code needs that."""
        # On a GPU, an index past the end of a shortened batch is an error that nothing recovers from.
        if self.device.type == "cpu":
            with suppress(Exception):  # Such code can fail in any way.
                return self.fitness(batch.head(2))
        return self.fitness(batch)

    def _as_tensor(self, value: Any) -> Tensor:
        try:
            value = value if isinstance(value, Tensor) else torch.tensor(value, device=self.device)
        except (RuntimeError, TypeError, ValueError):
            raise InputError(
                f"The fitness returned {type(value).__name__}, not a tensor. Return the loss from "
                "training_step, or give ParameterSearch a fitness=(module, batch) -> Tensor."
            ) from None
        tensor: Tensor = value.to(self.device)
        return tensor

    def leave_out_unscored(self, batches: Batches, leading: bool = False) -> bool:
        """Skip the batches with no finite fitness, or only the ``leading`` ones. Tell whether any has one."""
        if batches is self.train and batches.count == 1:
            return True
        unscored, kind = [], "training" if batches is self.train else "validation"
        for batch in tracked(batches, "Checking batches", batches.count, self.ranks.is_first):
            if not self.fitness(batch).float().mean().isfinite():
                unscored.append(batch.index)
            elif leading:
                break
        if len(unscored) == batches.count:
            self.require_fitness(batches.first)
            return False
        if unscored:
            self.note(f"{len(unscored)} of {batches.count} {kind} batches had no fitness, and were left out.")
            batches.leave_out(unscored)
        return True

    def require_fitness(self, batch: Batch) -> None:
        """Refuse a fitness that returns nothing for this batch."""
        with self.sandbox.isolated(batch) as data:
            self._as_tensor(self._fitness(data, batch.index))

    def note(self, text: str) -> None:
        """Tell the user something now, and again with the results."""
        if text not in self.notes:
            self.notes.append(text)
            self.say(text)

    def say(self, text: str) -> None:
        """Log a line, on one rank."""
        if self.ranks.is_first:
            log.info(text)

    def mean_fitness(self, batches: Iterable[Batch]) -> float:
        """Return the fitness of the current weights, with each sample counted once."""
        totals, sizes = zip(
            *((total(self.fitness(batch), batch), batch.size) for batch in batches), strict=True
        )
        return float(torch.stack(totals).sum()) / int(sum(sizes))


def total(value: Tensor, batch: Batch) -> Tensor:
    """Return a batch's fitness summed over its samples, in a precision at which order does not matter."""
    return value.cpu().double().mean() * batch.size
