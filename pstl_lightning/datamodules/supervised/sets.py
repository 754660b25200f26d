"""Labelled samples as they were read, before any split."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.class_names import describe_matches, merge_classes
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.tables.cells import number
from pstl_lightning.errors import InputError, listed
from pstl_lightning.tasks.task import Kind

log = logging.getLogger(__name__)


class Inputs(Protocol):
    """What a network reads of each sample, such as pictures or texts."""

    @property
    def digests(self) -> Indices:
        """A number per sample that depends on its content alone. Repeats share it."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Return what ``predict`` calls this sample."""


AnyInputs = TypeVar("AnyInputs", bound=Inputs)


@dataclass(frozen=True)
class SampleSet(Generic[AnyInputs]):
    """Inputs with their labels. ``origin`` names them in messages."""

    origin: str
    inputs: AnyInputs
    labels: NDArray[Any]
    """(samples,) indices into ``classes``; or (samples, classes), as booleans for several labels a sample, or
    as floats for numbers, which are NaN where missing."""
    classes: tuple[str, ...]
    """The names of the classes, the labels or the numbers."""
    groups: tuple[str, ...] = ()
    """Each sample's patient, author or object, if the user said which belong together."""

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def unlabelled(cls, origin: str, inputs: AnyInputs) -> Self:
        return cls(origin, inputs, np.zeros(len(inputs), np.int64), ())

    @property
    def kind(self) -> Kind:
        if self.labels.ndim == 1:
            return "multiclass"
        return "multilabel" if self.labels.dtype == bool else "regression"

    def describe_labels(self) -> str:
        """Name the classes, labels or numbers, each with the count of samples that have it."""
        if self.kind == "multiclass":
            heading, counts = "Classes", np.bincount(self.labels, minlength=len(self.classes))
        elif self.kind == "multilabel":
            heading, counts = "Labels, any number a sample", self.labels.sum(0)
        else:
            heading, counts = "Numbers", np.isfinite(self.labels).sum(0)
        return f"{heading}: {listed(f'{name} ({n})' for name, n in zip(self.classes, counts, strict=True))}."

    def as_numbers(self) -> Self:
        """Return the set for a regressor. Classes serve if their names are numbers, as a grade's are."""
        if self.kind != "multiclass":
            return replace(self, labels=self.labels.astype(np.float64))
        values = np.array([number(name) for name in self.classes])
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.origin} has classes, such as {listed(self.classes, 2, quoted=True)}, and a regressor "
                "needs numbers. Give a table of numbers, or a classifier as the model."
            )
        return replace(self, labels=values[self.labels, None], classes=("label",))

    def as_several_labels(self) -> Self:
        if self.kind != "multiclass":
            return self
        return replace(self, labels=self.labels[:, None] == np.arange(len(self.classes)))

    def among(self, classes: list[str], places: list[int]) -> Self:
        """Return the set with a longer list of ``classes``, in which its own have these ``places``."""
        if self.kind == "multiclass":
            labels = np.array(places, np.int64)[self.labels]
        else:
            absent = False if self.kind == "multilabel" else math.nan
            labels = np.full((len(self), len(classes)), absent)
            labels[:, places] = self.labels
        return replace(self, labels=labels, classes=tuple(classes))


def share_classes(
    train: SampleSet[AnyInputs], test: SampleSet[AnyInputs]
) -> tuple[SampleSet[AnyInputs], SampleSet[AnyInputs]]:
    """Give both sets one list of classes: those of ``train``, then any that only ``test`` has."""
    if train.kind != test.kind:
        train, test = train.as_several_labels(), test.as_several_labels()
    classes, places = merge_classes(train.classes, test.classes)
    if min(places, default=0) >= len(train.classes):
        ours, theirs = (f"{each.origin} ({listed(each.classes, 5)})" for each in (train, test))
        raise InputError(f"{theirs} shares no class with {ours}. Give the classes the same names in both.")
    if list(test.classes) != classes:
        rows = [at if at < len(train.classes) else None for at in places]
        log.info(f"{test.origin}, against {train.origin}: {describe_matches(test.classes, classes, rows)}.")
    return train.among(classes, list(range(len(train.classes)))), test.among(classes, places)
