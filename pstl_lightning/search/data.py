"""A search's training and validation data: seeded, and the same on every rank."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from pstl_lightning.errors import InputError
from pstl_lightning.search.batches import Batch, Batches, Budget, Loader, tensors_in
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.randomness import reseed


class SearchData:
    """Reads the training data at once, and the rest when it is asked for."""

    def __init__(
        self,
        train: Loader,
        validation: Loader | None,
        seed: int,
        budget: Budget,
        ranks: Ranks,
    ) -> None:
        self._train, self._validation, self._seed = train, validation, seed
        self._budget, self._ranks = budget, ranks
        # Half the budget at most, so that large data still leaves room for activations.
        share = Budget(half := budget.left // 2)
        self.train = self._load(train, share, "training")
        budget.take(half - share.left)
        if not self.train.count:
            raise InputError("The training loader gave no batch. Give the search at least one sample.")

    def validation(self) -> Batches | None:
        """Load the validation data."""
        batches = self._load(self._validation, self._budget, "validation") if self._validation else None
        return batches if batches and batches.count else None

    def augmented(self, copy: int) -> Iterator[Batch]:
        """Stream one copy of the training data. Copy 0 is :attr:`train`."""
        if copy == 0:
            return iter(self.train)
        every = enumerate(self._seeded(self._train, copy))
        return (Batch.of(data, index, copy) for index, data in every if index in self.train.sizes)

    def is_augmented(self) -> bool:
        """Tell whether the next copy of the training data differs from the first."""
        plain = self.train.first
        other = next(self.augmented(1), plain)
        return not all(map(torch.equal, tensors_in(plain.data), tensors_in(other.data)))

    def _load(self, loader: Loader, budget: Budget, kind: str) -> Batches:
        batches = Batches(partial(self._seeded, loader), budget, kind != "training", self._ranks.is_first)
        if not self._ranks.agree(batches.checksum):
            raise InputError(
                f"The ranks hold different {kind} data. The search shares the work itself: "
                "give every rank the whole data set, with the same split."
            )
        return batches

    def _seeded(self, loader: Loader, copy: int) -> Iterator[Any]:
        reseed(self._seed, "copy", copy)
        for index, data in enumerate(loader(copy)):
            yield data
            # The consumer may have drawn numbers since, and which ones depends on its candidates.
            reseed(self._seed, "copy", copy, index)
