"""Which subjects train, validate and test."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pstl_lightning.datamodules import split_sizes
from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

FEWEST_TRAINING = 10
Groups = list[list[int]]
"""The places in a cohort of the subjects that stay together."""


@dataclass(frozen=True)
class SubjectSplit:
    """Subject ids by role. ``fit`` and ``val`` together are the training subjects."""

    fit: list[str]
    val: list[str]
    test: list[str]
    held_out: list[str]
    """All subjects that are not for training, ``test`` first."""

    @property
    def training(self) -> list[str]:
        return self.fit + self.val

    def renamed(self, rename: Callable[[list[str]], Iterable[str]]) -> "SubjectSplit":
        return SubjectSplit(*(list(rename(role)) for role in (self.fit, self.val, self.test, self.held_out)))


class SplitSizes(split_sizes.SplitSizes):
    """How many subjects each role gets; see ``HealthDataModule`` for the meanings."""

    def __post_init__(self) -> None:
        if not 0 < self.val_split <= 0.5:
            raise InputError(f"val_split is a share above 0 and up to 0.5, not {self.val_split}.")
        if self.train_size is not None and self.train_size < FEWEST_TRAINING:
            raise InputError(f"train_size must be at least {FEWEST_TRAINING}, not {self.train_size}.")
        super().__post_init__()

    def count(self, subjects: int, file: str) -> tuple[int, int]:
        """Return the numbers of training and test subjects. Sizes that the user left alone shrink to fit."""
        test = self.test_count(subjects // 5)
        if self.train_size and not self.test_size:
            test = min(test, subjects - self.train_size)
        train = self.train_count(subjects - test)
        if train < FEWEST_TRAINING or test < 1 or train + test > subjects:
            raise InputError(
                f"{file}: {subjects} subjects have outcomes, too few to train on "
                f"{max(train, FEWEST_TRAINING)} and test on {max(test, 2)}. "
                "Check the ids, or lower train_size and test_size."
            )
        if self.split == "limited" and not self.train_size and train < split_sizes.LIMITED_TRAIN:
            log.warning("%s: with %d subjects, %d train and %d test.", file, subjects, train, test)
        return train, test

    def draw(self, cohort: Cohort, seed: int) -> SubjectSplit:
        """Shuffle the groups: the first train, the next test, and the rest are held out too."""
        train, test = self.count(len(cohort.subjects), cohort.features.file)
        groups, validation = _shuffled(_groups(cohort), seed), self._validation(train)
        fit = _take(groups, train - validation, spare=2)
        val = _take(groups, validation, spare=1)
        return _split(cohort, fit, val, groups, test)

    def follow(self, cohort: Cohort, leader: Cohort, roles: SubjectSplit, seed: int) -> SubjectSplit:
        """Give each group its role in the ``leader``, and fill the roles up from the groups that it lacks."""
        free = {cohort.groups[group[0]]: group for group in _groups(cohort)}
        held_out, val, fit = (
            [free.pop(number) for number in _related(cohort, leader, role) if number in free]
            for role in (roles.held_out, roles.val, roles.fit)
        )
        own = _shuffled(list(free.values()), seed)[::-1]
        train, test = self.count(len(cohort.subjects), cohort.features.file)
        held_out += _take(own, test - _size(held_out))
        available = _size(fit + val + own)
        train = available if self.split == "enough" and not self.train_size else min(train, available)
        if train < FEWEST_TRAINING:
            raise InputError(
                f"{cohort.features.file}: only {train} of its subjects are not held out by the target. "
                "Give the target a larger train_size, or use a larger source."
            )
        # The leader's validation subjects never train here, or the leader would validate on what was learned.
        validation, pool = self._validation(train), own + fit[::-1]
        val = _take(val, validation)
        val += _take(pool, validation - _size(val), spare=1)
        pool.reverse()
        fit = _take(pool, train - validation)
        held_out += [group for group in pool if cohort.groups[group[0]] in free]
        return _split(cohort, fit, val, held_out, test)

    def _validation(self, train: int) -> int:
        return max(1, round(train * self.val_split))


def _groups(cohort: Cohort) -> Groups:
    members = defaultdict(list)
    for place, number in enumerate(cohort.groups):
        members[number].append(place)
    return list(members.values())


def _related(cohort: Cohort, leader: Cohort, subjects: list[str]) -> list[int]:
    """Return the groups of ``cohort`` that hold the leader's ``subjects`` or their relatives."""
    places = cohort.places(subjects)
    for name in sorted(cohort.families.keys() & leader.families.keys()):
        families = {leader.families[name][place] for place in leader.places(subjects)} - {""}
        places += [place for place, family in enumerate(cohort.families[name]) if family in families]
    return [cohort.groups[place] for place in places]


def _size(groups: Groups) -> int:
    return sum(map(len, groups))


def _shuffled(groups: Groups, seed: int) -> Groups:
    return [groups[at] for at in np.random.default_rng(seed).permutation(len(groups))]


def _take(groups: Groups, subjects: int, spare: int = 0) -> Groups:
    """Move out the first groups that fit into ``subjects``, or else the smallest. ``spare`` groups stay."""
    places: list[int] = []
    most = len(groups) - spare
    for at, group in enumerate(groups):
        if len(group) <= subjects and len(places) < most:
            places.append(at)
            subjects -= len(group)
    if not places and subjects > 0 and most > 0:
        places = [min(range(len(groups)), key=lambda at: len(groups[at]))]
    return [groups.pop(at) for at in reversed(places)][::-1]


def _split(cohort: Cohort, fit: Groups, val: Groups, held_out: Groups, test: int) -> SubjectSplit:
    names = [[cohort.subjects[at] for group in role for at in group] for role in (fit, val, held_out)]
    if len(names[0]) < FEWEST_TRAINING // 2 or not val:
        raise InputError(
            f"{cohort.features.file}: its {len(set(cohort.groups))} group(s) of related or near-identical "
            "subjects are too few to train, validate and test on. Choose a finer group."
        )
    return SubjectSplit(names[0], names[1], names[2][:test], names[2])
