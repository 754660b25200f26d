"""Reunite the groups that a stratified draw has divided, changing as little as possible."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np

from pstl_lightning.datamodules.splits.samples import ClassifiedSamples, Indices, Mask
from pstl_lightning.errors import InputError

_TRAIN, _VAL, _HELD_OUT = range(3)


class Parts(NamedTuple):
    train: Indices
    val: Indices
    held_out: Indices


def keep_together(drawn: Parts, spare: Indices, pool: ClassifiedSamples, barred: Mask) -> Parts:
    """Mend the parts so that no group is in two of them, and no ``barred`` sample is learnt from.

    Parts that are sound come back as they are. Otherwise whole groups change sides, and samples of the same
    class from the other parts or from ``spare`` take their places, so that sizes and shares barely move.
    """
    sides = [np.unique(pool.groups[part]) for part in drawn]
    straddles = len(np.unique(np.concatenate(sides))) < sum(map(len, sides))
    if not (straddles or barred[drawn.train].any() or barred[drawn.val].any()):
        return drawn
    allowed = Parts(*(part[~barred[part]] for part in drawn))
    spare = spare[~barred[spare]]
    hands = _deal(drawn, allowed, spare, pool)
    if any(len(part) and not hand for part, hand in zip(drawn, hands, strict=True)):
        count = len(np.unique(pool.groups[np.concatenate([*allowed, spare])]))
        raise InputError(
            f"{pool.origin}: beside what is held out, its {pool.noun} form {count} groups or sets of "
            f"duplicates: too few to train, validate and test on different ones. Add {pool.noun}, or check "
            "group."
        )
    return Parts(*(_in_place(part, hand) for part, hand in zip(drawn, hands, strict=True)))


def _deal(drawn: Parts, allowed: Parts, spare: Indices, pool: ClassifiedSamples) -> list[dict[int, None]]:
    """Return each part's samples. A part is offered its own first, and then those that cost the least."""
    train, val, held_out = allowed
    dealer = _Dealer(drawn, np.concatenate(allowed), pool)
    for_validation = np.concatenate([val, spare, held_out, train[::-1]])
    holds_out = len(drawn.held_out) > 0

    # Before any part fills up, each gets what it cannot do without.
    dealer.cover_classes(_TRAIN, chain(train, spare, val, held_out))
    dealer.fill(_VAL, for_validation, at_most=1)
    if holds_out:
        dealer.cover_classes(_HELD_OUT, held_out)
        dealer.fill(_HELD_OUT, train[::-1], at_most=1)

    labelled = len(drawn.train) + len(drawn.val)
    share_left = min((sum(map(len, allowed)) + len(spare)) / labelled, 1)
    dealer.fill(_VAL, for_validation, at_most=round(len(drawn.val) * share_left))
    dealer.fill(_TRAIN, np.concatenate([train, val, spare, held_out]), labelled - len(dealer.hands[_VAL]))
    if holds_out:
        for sample in chain(held_out, val, train):
            dealer.give(_HELD_OUT, sample)
    return dealer.hands


class _Dealer:
    """Give samples to the parts. A sample takes along those of its group that were ``in_use``."""

    def __init__(self, drawn: Parts, in_use: Indices, pool: ClassifiedSamples) -> None:
        self.hands: list[dict[int, None]] = [{} for _ in drawn]
        """Each part's samples, as a set that keeps its order."""
        self._labels = pool.labels
        self._groups = pool.groups
        self._room = [np.bincount(pool.labels[part], minlength=pool.labels.max() + 1) for part in drawn]
        """How many more of each class each part wants."""
        self._part_of_group: dict[int, int] = {}
        self._members: dict[int, list[int]] = defaultdict(list)
        for sample in in_use:
            self._members[pool.groups[sample]].append(sample)

    def give(self, part: int, sample: int) -> None:
        """Add the sample and its group, unless another part has that."""
        for member in self._taken_with(part, sample):
            self._part_of_group[self._groups[member]] = part
            self.hands[part][member] = None
            self._room[part][self._labels[member]] -= 1

    def cover_classes(self, part: int, candidates: Iterable[int]) -> None:
        """Add one group for each class that the part wants."""
        wanted = self._room[part].copy()
        for sample in candidates:
            label = self._labels[sample]
            if self._room[part][label] == wanted[label] > 0:
                self.give(part, sample)

    def fill(self, part: int, candidates: Indices, at_most: int) -> None:
        """Add groups that fit, first for the classes that are short. An empty part takes one of any size."""
        hand = self.hands[part]
        for any_class in (False, True):
            for sample in candidates:
                if len(hand) >= at_most:
                    return
                fits = not hand or len(hand) + len(self._taken_with(part, sample)) <= at_most
                if fits and (any_class or self._room[part][self._labels[sample]] > 0):
                    self.give(part, sample)

    def _taken_with(self, part: int, sample: int) -> list[int]:
        group = self._groups[sample]
        if group not in self._part_of_group:
            return list(dict.fromkeys([sample, *self._members[group]]))
        return [sample] if self._part_of_group[group] == part and sample not in self.hands[part] else []


def _in_place(before: Indices, hand: Iterable[int]) -> Indices:
    """Put newcomers where others left. A sample's place decides its augmentation."""
    after = np.fromiter(hand, np.int64)
    vacant = np.flatnonzero(~np.isin(before, after))
    new = after[~np.isin(after, before)]
    result = before.copy()
    result[vacant[: len(new)]] = new[: len(vacant)]
    return np.concatenate([np.delete(result, vacant[len(new) :]), new[len(vacant) :]])
