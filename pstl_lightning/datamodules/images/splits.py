"""Seeded, stratified splits in which no picture has two roles."""

import logging
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.images.groups import keep_together
from pstl_lightning.datamodules.images.sets import ImageSet, Indices
from pstl_lightning.datamodules.split_sizes import SplitSizes
from pstl_lightning.errors import InputError
from pstl_lightning.seeding import derive_seed

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2


class Split(NamedTuple):
    """Indices into the training set; ``test`` and ``full_test`` index the test set if there is one."""

    train: Indices
    val: Indices
    test: Indices
    full_test: Indices


class SplitPlan(SplitSizes):
    """How many images each role gets, and which."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.val_split < 1 or (self.val_split >= 1 and float(self.val_split).is_integer())):
            raise InputError(f"val_split: give a share between 0 and 1 or a count, not {self.val_split}.")

    def draw(
        self,
        pool: ImageSet,
        test: ImageSet | None,
        usable: Indices,
        seed: int,
        groups: Indices,
        barred: NDArray[np.bool_],
    ) -> Split:
        """Split the ``usable`` images of ``pool``. With no ``test`` set, the rest is held out.

        Images with one number in ``groups`` share a role, and ``barred`` ones are not learnt from.
        """
        generator = np.random.default_rng(derive_seed(seed, "split"))
        ordered = stratified_order(usable, pool.labels, generator)
        classes = len(np.unique(pool.labels[usable]))
        count = self._train_count(pool, len(usable), classes, hold_out=test is None)
        labelled = stratified_order(ordered[:count], pool.labels, generator)
        val_count = self._val_count(count, classes)

        # Training keeps a shuffled order, so that any run of it is a fair sample.
        rest, none = ordered[count:], ordered[:0]
        drawn = (labelled[:-val_count], labelled[-val_count:], np.sort(rest) if test is None else none)
        train, val, held_out = keep_together(drawn, none if test is None else rest, pool, groups, barred)
        if moved := len(np.setdiff1d(drawn[0], train)) + len(np.setdiff1d(drawn[1], val)):
            log.info(
                f"{pool.origin}: {moved} images were left out or changed roles, to keep copies and groups on "
                f"one side of the split. {len(train)} train and {len(val)} validate."
            )
        held_out = held_out if test is None else np.arange(len(test))
        tested = pool if test is None else test
        if self.test_size is not None and self.test_size > len(held_out):
            raise InputError(
                f"test_size: {self.test_size} images asked for, but {tested.origin} has {len(held_out)} "
                "held out. Lower test_size."
            )
        # A generator of its own keeps the test images the same at every train_size.
        generator = np.random.default_rng(derive_seed(seed, "test"))
        chosen = stratified_order(held_out, tested.labels, generator)[-self.test_count(len(held_out)) :]
        return Split(train, np.sort(val), np.sort(chosen), np.sort(held_out))

    def _train_count(self, pool: ImageSet, usable: int, classes: int, hold_out: bool) -> int:
        has = f"{pool.origin} has {usable} usable images"
        if usable < len(pool):
            has += f" ({len(pool) - usable} more are repeats or are held out for testing)"
        if classes < 2:
            raise InputError(f"{has} in {classes} class(es). Training needs images of two classes or more.")
        if self.train_size is None:
            spare = max(self.test_size or 1, round(HELD_OUT_SHARE * usable)) if hold_out else 0
            count = self.train_count(usable - spare)
            if usable - spare <= classes:
                raise InputError(
                    f"{has} in {classes} classes: too few to train, validate and test. "
                    f"Add images{', or lower test_size' if hold_out and self.test_size else ''}."
                )
        else:
            count = self.train_size
            if count > usable - hold_out:
                some = ", and some must be left to test on" if hold_out else ""
                raise InputError(f"train_size: {count} images asked for, but {has}{some}. Lower train_size.")
        if count <= classes:
            raise InputError(
                f"train_size: {count} images cannot give each of {classes} classes one and leave one for "
                "validation. Raise train_size."
            )
        return count

    def _val_count(self, labelled: int, classes: int) -> int:
        spare = labelled - classes
        if self.val_split < 1:
            return min(max(1, round(self.val_split * labelled)), spare)
        if self.val_split > spare:
            raise InputError(
                f"val_split: {self.val_split} of {labelled} images would leave a class with none to train "
                "on. Lower val_split."
            )
        return int(self.val_split)


def stratified_order(indices: Indices, labels: Indices, generator: np.random.Generator) -> Indices:
    """Shuffle so that one image of each class comes first, and every stretch keeps the classes' shares."""
    shuffled = generator.permutation(indices)
    own = labels[shuffled]
    counts = np.bincount(own)
    rank = np.empty(len(own), dtype=np.int64)
    rank[np.argsort(own, kind="stable")] = np.arange(len(own)) - np.repeat(np.cumsum(counts) - counts, counts)
    position = np.where(rank == 0, 0.0, (rank + 0.5) / counts[own])
    return shuffled[np.argsort(position, kind="stable")]


def distinct(digests: Indices, barred: Indices) -> Indices:
    """Return the index of each picture's first copy, leaving out those whose digest is ``barred``."""
    first = np.sort(np.unique(digests, return_index=True)[1])
    return first[~np.isin(digests[first], barred)]
