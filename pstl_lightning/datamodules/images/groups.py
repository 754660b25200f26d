"""Keep the copies of a picture, and the pictures of one patient or object, on one side of a split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pstl_lightning.datamodules.images.copies import find_copies
from pstl_lightning.datamodules.images.sets import ImageSet, Indices
from pstl_lightning.errors import InputError

TRAIN, VAL, HELD_OUT = range(3)


def number_groups(sets: Sequence[ImageSet], copies: bool) -> list[Indices]:
    """Number each set's images, so that repeats, namesakes in ``groups`` and, if asked, copies share one."""
    digests = np.concatenate([images.pictures.digests for images in sets])
    _, first, picture = np.unique(digests, return_index=True, return_inverse=True)
    starts = np.cumsum([0, *map(len, sets)])
    leaders: dict[str, int] = {}
    named = [
        (leaders.setdefault(name, start + index), start + index)
        for start, images in zip(starts, sets, strict=False)
        for index, name in enumerate(images.groups)
    ]
    pairs = picture[np.array(named, dtype=np.int64).reshape(-1, 2)]
    if copies:
        classes = np.concatenate([np.array(images.classes)[images.labels] for images in sets])[first]
        _, label, counts = np.unique(classes, return_inverse=True, return_counts=True)
        # What over half of a class looks like is no copy.
        most = np.maximum(counts[label] // 2 - 1, 1)
        sketches = np.concatenate([images.pictures.sketches for images in sets])[first]
        pairs = np.concatenate([pairs, find_copies(sketches, most)])
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(first), len(first)))
    return np.split(connected_components(graph, directed=False)[1][picture].astype(np.int64), starts[1:-1])


def keep_together(
    parts: Sequence[Indices], spare: Indices, pool: ImageSet, groups: Indices, barred: NDArray[np.bool_]
) -> list[Indices]:
    """Mend the training, validation and held-out images so that no group is in two, and none is ``barred``.

    Parts that are sound come back as they are. Otherwise whole groups change sides, and images of the same
    class from the other parts or from ``spare`` take their places, so that sizes and shares barely move.
    """
    sides = [np.unique(groups[part]) for part in parts]
    straddles = len(np.unique(np.concatenate(sides))) < sum(map(len, sides))
    if not straddles and not barred[np.concatenate(parts[:HELD_OUT])].any():
        return list(parts)
    train, val, held_out, spare = (part[~barred[part]] for part in (*parts, spare))
    dealer = _Dealer(parts, np.concatenate([train, val, held_out]), pool.labels, groups)
    # Before any part fills up, each gets what it cannot do without.
    dealer.cover_classes(TRAIN, chain(train, spare, val, held_out))
    dealer.fill(VAL, chain(val, spare, held_out, train[::-1]), at_most=1)
    dealer.cover_classes(HELD_OUT, held_out)
    dealer.fill(HELD_OUT, train[::-1], at_most=min(len(parts[HELD_OUT]), 1))
    size = len(parts[TRAIN]) + len(parts[VAL])
    left = len(train) + len(val) + len(held_out) + len(spare)
    dealer.fill(VAL, chain(val, spare, held_out, train[::-1]), round(len(parts[VAL]) * min(left / size, 1)))
    dealer.fill(TRAIN, chain(train, val, spare, held_out), size - len(dealer.hands[VAL]))
    if len(parts[HELD_OUT]):
        for image in chain(held_out, val, train):
            dealer.give(HELD_OUT, image)
    if any(len(part) and not hand for part, hand in zip(parts, dealer.hands, strict=True)):
        count = len(np.unique(groups[np.concatenate([train, val, held_out, spare])]))
        raise InputError(
            f"{pool.origin}: beside what is held out, its images form {count} groups or sets of copies: too "
            "few to train, validate and test on different ones. Add images, or check group."
        )
    return [_in_place(part, hand) for part, hand in zip(parts, dealer.hands, strict=True)]


class _Dealer:
    """Give images to the parts. An image takes along those of its group that were in ``use``."""

    def __init__(self, parts: Sequence[Indices], use: Indices, labels: Indices, groups: Indices) -> None:
        self.labels, self.groups = labels, groups
        self.room = [np.bincount(labels[part], minlength=labels.max() + 1) for part in parts]
        self.hands: list[dict[int, None]] = [{} for _ in parts]
        self.sides: dict[int, int] = {}
        self.members: dict[int, list[int]] = defaultdict(list)
        for image in use:
            self.members[groups[image]].append(image)

    def taken_with(self, part: int, image: int) -> list[int]:
        group = self.groups[image]
        if self.sides.get(group, part) != part or image in self.hands[part]:
            return []
        return list(dict.fromkeys([image, *([] if group in self.sides else self.members[group])]))

    def give(self, part: int, image: int) -> None:
        for member in self.taken_with(part, image):
            self.sides[self.groups[member]] = part
            self.hands[part][member] = None
            self.room[part][self.labels[member]] -= 1

    def cover_classes(self, part: int, candidates: Iterable[int]) -> None:
        full = self.room[part].copy()
        for image in candidates:
            if self.room[part][self.labels[image]] == full[self.labels[image]] > 0:
                self.give(part, image)

    def fill(self, part: int, candidates: Iterable[int], at_most: int) -> None:
        """Add groups that fit, first for the classes that are short. An empty part takes one of any size."""
        hand, candidates = self.hands[part], list(candidates)
        for any_class in (False, True):
            for image in candidates:
                if len(hand) >= at_most:
                    return
                fits = not hand or len(hand) + len(self.taken_with(part, image)) <= at_most
                if fits and (any_class or self.room[part][self.labels[image]] > 0):
                    self.give(part, image)


def _in_place(before: Indices, hand: Iterable[int]) -> Indices:
    """Put newcomers where others left. An image's place decides its augmentation."""
    after = np.fromiter(hand, np.int64)
    vacant, new = np.flatnonzero(~np.isin(before, after)), after[~np.isin(after, before)]
    result = before.copy()
    result[vacant[: len(new)]] = new[: len(vacant)]
    return np.concatenate([np.delete(result, vacant[len(new) :]), new[len(vacant) :]])
