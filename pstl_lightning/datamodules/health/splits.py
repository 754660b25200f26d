"""Which subjects train, validate and test."""

import logging
from dataclasses import dataclass

import numpy as np

from pstl_lightning.datamodules import split_sizes
from pstl_lightning.datamodules.health.subject_ids import match
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

FEWEST_TRAINING = 10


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

    def draw(self, subjects: list[str], seed: int, file: str) -> SubjectSplit:
        """Shuffle the sorted ids: the first train, the next test, and the rest are held out too."""
        train, test = self.count(len(subjects), file)
        order = _shuffled(subjects, seed)
        fit = train - self._validation(train)
        return SubjectSplit(order[:fit], order[fit:train], order[train : train + test], order[train:])

    def follow(self, leader: SubjectSplit, subjects: list[str], seed: int, file: str) -> SubjectSplit:
        """Give each subject its role in ``leader``, and fill the roles up from subjects that it lacks."""
        fit, val, held_out = (
            [subjects[at] for at in match(role, subjects) if at is not None]
            for role in (leader.fit, leader.val, leader.held_out)
        )
        placed = {*fit, *val, *held_out}
        free = _shuffled([subject for subject in subjects if subject not in placed], seed)
        train, test = self.count(len(subjects), file)
        held_out += [free.pop() for _ in range(min(len(free), test - len(held_out)))]
        available = len(fit) + len(val) + len(free)
        train = available if self.split == "enough" and not self.train_size else min(train, available)
        validation = self._validation(train)
        if train < FEWEST_TRAINING:
            raise InputError(
                f"{file}: only {train} of its subjects are not held out by the target. "
                "Give the target a larger train_size, or use a larger source."
            )
        # The leader's validation subjects never train here, or the leader would validate on what was learned.
        pool = fit + free
        val = val[:validation] + [pool.pop() for _ in range(validation - len(val))]
        fit, spare = pool[: train - validation], pool[train - validation :]
        held_out += [subject for subject in spare if subject not in placed]
        return SubjectSplit(fit, val, held_out[:test], held_out)

    def _validation(self, train: int) -> int:
        return max(1, round(train * self.val_split))


def _shuffled(subjects: list[str], seed: int) -> list[str]:
    return [subjects[at] for at in np.random.default_rng(seed).permutation(len(subjects))]
