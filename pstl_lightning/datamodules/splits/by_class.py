"""A stratified split: each part has the classes in their shares, and training has every class."""

import logging

import numpy as np

from pstl_lightning.datamodules.splits.mending import Parts, keep_together
from pstl_lightning.datamodules.splits.samples import ClassifiedSamples, Indices, Mask, Split
from pstl_lightning.datamodules.splits.sizes import HELD_OUT_SHARE, SplitSizes
from pstl_lightning.errors import InputError
from pstl_lightning.seeding import derive_seed

log = logging.getLogger(__name__)


def split_by_class(
    sizes: SplitSizes,
    pool: ClassifiedSamples,
    test: ClassifiedSamples | None,
    usable: Indices,
    barred: Mask,
    seed: int,
) -> Split:
    """Draw the training, validation and test samples.

    Args:
        sizes: How many each role gets.
        pool: The samples to learn from.
        test: A test set of its own. With None, what is left of ``pool`` is held out.
        usable: Those of ``pool`` that are drawn from.
        barred: For each of ``pool``, whether it must be replaced if it is drawn.
        seed: Decides the draw.
    """
    generator = np.random.default_rng(derive_seed(seed, "split"))
    classes = len(np.unique(pool.labels[usable]))
    count = _train_count(sizes, pool, len(usable), classes, hold_out=test is None)
    val_count = _val_count(sizes, count, classes, pool.noun)
    labelled, rest = np.split(stratified_order(usable, pool.labels, generator), [count])
    # Training keeps a shuffled order, so that any run of it is a fair sample.
    train, val = np.split(stratified_order(labelled, pool.labels, generator), [-val_count])

    nothing = np.empty(0, np.int64)
    drawn = Parts(train, val, np.sort(rest) if test is None else nothing)
    parts = keep_together(drawn, nothing if test is None else rest, pool, barred)
    if moved := len(np.setdiff1d(drawn.train, parts.train)) + len(np.setdiff1d(drawn.val, parts.val)):
        log.info(
            f"{pool.origin}: {moved} {pool.noun} were left out or changed roles, to keep duplicates and "
            f"groups on one side of the split. {len(parts.train)} train and {len(parts.val)} validate."
        )
    held_out = parts.held_out if test is None else np.arange(len(test))
    chosen = _choose_test(sizes, pool if test is None else test, held_out, seed)
    return Split(parts.train, np.sort(parts.val), np.sort(chosen), np.sort(held_out))


def stratified_order(indices: Indices, labels: Indices, generator: np.random.Generator) -> Indices:
    """Shuffle so that one sample of each class comes first, and every stretch keeps the classes' shares."""
    shuffled = generator.permutation(indices)
    own = labels[shuffled]
    counts = np.bincount(own)
    class_starts = np.cumsum(counts) - counts
    rank_in_class = np.empty(len(own), dtype=np.int64)
    rank_in_class[np.argsort(own, kind="stable")] = np.arange(len(own)) - np.repeat(class_starts, counts)
    position = np.where(rank_in_class == 0, 0.0, (rank_in_class + 0.5) / counts[own])
    return shuffled[np.argsort(position, kind="stable")]


def _train_count(
    sizes: SplitSizes, pool: ClassifiedSamples, usable: int, classes: int, hold_out: bool
) -> int:
    noun = pool.noun
    has = f"{pool.origin} has {usable} usable {noun}"
    if usable < len(pool):
        has += f" ({len(pool) - usable} more are repeats or are held out for testing)"
    if classes < 2:
        raise InputError(f"{has} in {classes} class(es). Training needs {noun} of two classes or more.")

    if sizes.train_size is None:
        held_out = max(sizes.test_size or 1, round(HELD_OUT_SHARE * usable)) if hold_out else 0
        if usable - held_out <= classes:
            remedy = f"Add {noun}, or lower test_size" if hold_out and sizes.test_size else f"Add {noun}"
            raise InputError(f"{has} in {classes} classes: too few to train, validate and test. {remedy}.")
        count = sizes.train_count(usable - held_out)
    else:
        count = sizes.train_size
        if count > usable or (hold_out and count == usable):
            some = ", and some must be left to test on" if hold_out else ""
            raise InputError(f"train_size: {count} {noun} asked for, but {has}{some}. Lower train_size.")

    if count <= classes:
        raise InputError(
            f"train_size: {count} {noun} cannot give each of {classes} classes one and leave one for "
            "validation. Raise train_size."
        )
    return count


def _val_count(sizes: SplitSizes, labelled: int, classes: int, noun: str) -> int:
    """A share shrinks to leave each class one sample to train on. A number that does not is refused."""
    most = labelled - classes
    if sizes.val_split > most:
        raise InputError(
            f"val_split: {sizes.val_split} of {labelled} {noun} would leave a class with none to train on. "
            "Lower val_split."
        )
    return min(sizes.val_count(labelled), most)


def _choose_test(sizes: SplitSizes, tested: ClassifiedSamples, held_out: Indices, seed: int) -> Indices:
    count = sizes.test_count(len(held_out))
    if count > len(held_out):
        raise InputError(
            f"test_size: {count} {tested.noun} asked for, but {tested.origin} has {len(held_out)} held out. "
            "Lower test_size."
        )
    # A generator of its own keeps the test samples the same at every train_size.
    generator = np.random.default_rng(derive_seed(seed, "test"))
    return stratified_order(held_out, tested.labels, generator)[-count:]
