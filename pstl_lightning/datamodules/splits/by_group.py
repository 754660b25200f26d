"""A split that deals whole groups in a random order, for samples that have no classes."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from pstl_lightning.datamodules.splits.samples import Samples, Split
from pstl_lightning.datamodules.splits.sizes import HELD_OUT_SHARE, LIMITED_TRAIN, SplitSizes
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

FEWEST_TRAINING = 10
Groups = list[list[int]]
"""The indices of the samples that stay together."""


def split_by_group(sizes: SplitSizes, samples: Samples, seed: int) -> Split:
    """Shuffle the groups: the first train, the next validate, and the rest are held out."""
    training, test_count = _counts(sizes, samples)
    val_count = sizes.val_count(training)
    groups = _shuffled(_members(samples).values(), seed)
    train, groups = _take(groups, training - val_count, spare=2)
    val, held_out = _take(groups, val_count, spare=1)
    return _as_split(samples, train, val, held_out, test_count)


def follow_target(
    sizes: SplitSizes,
    samples: Samples,
    seed: int,
    target_train: Iterable[int],
    target_val: Iterable[int],
    target_held_out: Iterable[int],
) -> Split:
    """Split a source that shares groups with its target, which gave the groups of these numbers their roles.

    Those keep them, and the source's own groups fill each role up.
    """
    unshared = _members(samples)

    def claim(numbers: Iterable[int]) -> Groups:
        return [unshared.pop(number) for number in numbers if number in unshared]

    # A group with several roles gets the one that is furthest from training.
    held_out = claim(target_held_out)
    val = claim(target_val)
    train = claim(target_train)

    training, test_count = _counts(sizes, samples)
    own = _shuffled(unshared.values(), seed)[::-1]
    more_held_out, own = _take(own, test_count - _size(held_out))
    available = _size(train + val + own)
    training = available if sizes.split == "enough" and not sizes.train_size else min(training, available)
    if training < FEWEST_TRAINING:
        raise InputError(
            f"{samples.origin}: only {training} of its {samples.noun} are not held out by the target. "
            "Give the target a larger train_size, or use a larger source."
        )

    # The target's validation groups never train here, or it would validate on what was learnt.
    val_count = sizes.val_count(training)
    val, _ = _take(val, val_count)
    more_val, left = _take(own + train[::-1], val_count - _size(val), spare=1)
    train, left = _take(left[::-1], training - val_count)
    unused_own = [group for group in left if samples.groups[group[0]] in unshared]
    return _as_split(samples, train, val + more_val, held_out + more_held_out + unused_own, test_count)


def _counts(sizes: SplitSizes, samples: Samples) -> tuple[int, int]:
    """Return the numbers of training and test samples. Sizes that the user left alone shrink to fit."""
    total = len(samples)
    test = sizes.test_count(int(HELD_OUT_SHARE * total))
    if sizes.train_size and not sizes.test_size:
        test = min(test, total - sizes.train_size)
    training = sizes.train_count(total - test)
    if training < FEWEST_TRAINING or test < 1 or training + test > total:
        raise InputError(
            f"{samples.origin}: {total} {samples.noun} are labelled, too few to train on "
            f"{max(training, FEWEST_TRAINING)} and test on {max(test, 2)}. "
            "Check the ids, or lower train_size and test_size."
        )
    if sizes.split == "limited" and not sizes.train_size and training < LIMITED_TRAIN:
        log.warning(f"{samples.origin}: with {total} {samples.noun}, {training} train and {test} test.")
    return training, test


def _members(samples: Samples) -> dict[int, list[int]]:
    members = defaultdict(list)
    for index, number in enumerate(samples.groups.tolist()):
        members[number].append(index)
    return dict(members)


def _size(groups: Groups) -> int:
    return sum(map(len, groups))


def _shuffled(groups: Iterable[list[int]], seed: int) -> Groups:
    groups = list(groups)
    return [groups[at] for at in np.random.default_rng(seed).permutation(len(groups))]


def _take(groups: Groups, room: int, spare: int = 0) -> tuple[Groups, Groups]:
    """Return the first groups that fit ``room``, or else the smallest; and the rest, ``spare`` or more."""
    most = len(groups) - spare
    taken: Groups = []
    left: Groups = []
    for group in groups:
        if len(group) <= room and len(taken) < most:
            taken.append(group)
            room -= len(group)
        else:
            left.append(group)
    if not taken and room > 0 and most > 0:
        taken.append(min(left, key=len))
        left.remove(taken[0])
    return taken, left


def _as_split(samples: Samples, train: Groups, val: Groups, held_out: Groups, test_count: int) -> Split:
    if _size(train) < FEWEST_TRAINING // 2 or not val:
        raise InputError(
            f"{samples.origin}: its {len(np.unique(samples.groups))} group(s) of related or near-identical "
            f"{samples.noun} are too few to train, validate and test on. Choose a finer group."
        )
    training, validation, full_test = (
        np.array([index for group in role for index in group], np.int64) for role in (train, val, held_out)
    )
    return Split(training, validation, full_test[:test_count], full_test)
