"""Which subjects train, validate and test, by their ids."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.splits.by_group import follow_target, split_by_group
from pstl_lightning.datamodules.splits.samples import Samples, Split
from pstl_lightning.datamodules.splits.sizes import SplitSizes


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


def split_cohort(sizes: SplitSizes, cohort: Cohort, seed: int) -> SubjectSplit:
    """Deal the cohort's groups to the roles."""
    return _by_id(cohort, split_by_group(sizes, _samples(cohort), seed))


def split_source(
    sizes: SplitSizes, cohort: Cohort, seed: int, target: Cohort, roles: SubjectSplit
) -> SubjectSplit:
    """Give the target's subjects and their relatives the ``roles`` that they have there; deal the rest."""
    shared = (_related(cohort, target, role) for role in (roles.fit, roles.val, roles.held_out))
    return _by_id(cohort, follow_target(sizes, _samples(cohort), seed, *shared))


def _samples(cohort: Cohort) -> Samples:
    return Samples(cohort.features.file, "subjects", np.array(cohort.groups, np.int64))


def _by_id(cohort: Cohort, split: Split) -> SubjectSplit:
    return SubjectSplit(*([cohort.subjects[place] for place in role] for role in split))


def _related(cohort: Cohort, target: Cohort, subjects: list[str]) -> list[int]:
    """Return the groups of ``cohort`` that hold the target's ``subjects`` or their relatives."""
    places = cohort.places(subjects)
    for name in sorted(cohort.families.keys() & target.families.keys()):
        families = {target.families[name][place] for place in target.places(subjects)} - {""}
        places += [place for place, family in enumerate(cohort.families[name]) if family in families]
    return [cohort.groups[place] for place in places]
