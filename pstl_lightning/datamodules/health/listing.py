"""The lists of the subjects and columns that a run used and left out."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.preparation import Preparation
from pstl_lightning.datamodules.health.splits import SubjectSplit
from pstl_lightning.datamodules.health.table import Records
from pstl_lightning.files import write_csv

MOST_CPGS_LISTED = 1000


def write_lists(folder: Path, parts: Mapping[str, tuple[Cohort, SubjectSplit, Preparation]]) -> None:
    """Write ``subjects.csv`` and ``columns.csv`` for the target's data and, if it has one, the source's."""
    subjects = [
        (name, *row) for name, (cohort, split, _) in parts.items() for row in _subjects(cohort, split)
    ]
    columns = [
        (name, *row) for name, (cohort, _, prepared) in parts.items() for row in _columns(cohort, prepared)
    ]
    write_csv(
        folder / "subjects.csv",
        dict(zip(("data", "file", "subject", "use", "reason"), zip(*subjects, strict=True), strict=True)),
    )
    write_csv(
        folder / "columns.csv",
        dict(zip(("data", "file", "column", "use", "reason"), zip(*columns, strict=True), strict=True)),
    )


def _files(cohort: Cohort) -> dict[str, Records]:
    return {"features": cohort.features, "outcomes": cohort.outcome_records}


def _subjects(cohort: Cohort, split: SubjectSplit) -> Iterator[tuple[str, ...]]:
    roles = {"held out": split.held_out, "test": split.test, "validation": split.val, "training": split.fit}
    role_of = {subject: role for role, subjects in roles.items() for subject in subjects}
    for subject, group in zip(cohort.subjects, cohort.groups, strict=True):
        first = cohort.subjects[group]
        reason = f"stays with {first}" if first != subject else ""
        yield (
            "both",
            subject,
            role_of.get(subject, "left out"),
            reason if subject in role_of else "train_size",
        )
    for file, records in _files(cohort).items():
        yield from ((file, subject, "left out", reason) for subject, reason in records.dropped.items())


def _columns(cohort: Cohort, preparation: Preparation) -> Iterator[tuple[str, ...]]:
    used = {"features": preparation.encoder.names, "outcomes": preparation.scales.names}
    for file, records in _files(cohort).items():
        if records.id_column:
            yield file, records.id_column, "ids", ""
        many = len(used[file]) > MOST_CPGS_LISTED and records.methylation
        for name in [f"all other {len(used[file])} CpGs"] if many else used[file]:
            yield file, name, "input" if file == "features" else "outcome", ""
        kept, unfit = (
            set(used[file]),
            "constant, or free text" if file == "features" and not records.methylation else "constant",
        )
        for name in dict.fromkeys([*records.unused, *records.names]):
            if name not in kept:
                yield file, name, "left out", records.unused.get(name, unfit)
