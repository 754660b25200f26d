"""Read features and outcomes, and join them by subject."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.methylation import looks_like_methylation, read_methylation
from pstl_lightning.datamodules.health.subject_ids import IdRules, find_axes, loose, match
from pstl_lightning.datamodules.health.tables.cells import MISSING_NUMBER, examples, label, numbers
from pstl_lightning.datamodules.health.tables.sheets import open_sheet
from pstl_lightning.datamodules.health.tables.table import Records, Table, read_cells
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Kind = Literal["survey", "methylation"]
_YES_NO = {"yes": "1", "y": "1", "true": "1", "no": "0", "n": "0", "false": "0"}


@dataclass(frozen=True)
class Reading:
    """How the files are to be read; see ``HealthDataModule`` for the meanings."""

    kind: Kind | None = None
    outcome_columns: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()
    ids: IdRules = field(default_factory=IdRules)


@dataclass(frozen=True, eq=False)
class Cohort:
    """The subjects that have both features and an outcome, in the order of their ids."""

    subjects: list[str]
    features: Records
    rows: NDArray[np.intp]
    """Each subject's row in ``features``, which is too large to copy into order."""
    outcome_names: list[str]
    outcomes: NDArray[np.float64]
    """Subjects by outcomes, NaN where missing."""

    def places(self, subjects: list[str]) -> list[int]:
        """Return the places of those of ``subjects`` that are in this cohort."""
        return [place for place in match(subjects, self.subjects) if place is not None]


def read_features(path: Path, reading: Reading) -> Table:
    """Read a survey or a methylation matrix."""
    with open_sheet(path, f"features ({path})") as sheet:
        if reading.kind == "methylation" or (reading.kind is None and looks_like_methylation(sheet)):
            return read_methylation(sheet, reading.missing_values)
        return read_cells(sheet)


def read_new_subjects(path: Path, reading: Reading, names: list[str]) -> Records:
    """Read features that have no outcomes: the ``names`` that a network reads show the orientation."""
    table = read_features(path, reading)
    axes = reading.ids.axes(table, features=True)
    across, down = (
        sum(at is not None for at in match(names, side)) for side in (table.header, table.row_names)
    )
    axis = next((axis for axis in axes if (axis.column is None) == (down > across)), axes[0])
    records = table.records(axis, reading.missing_values)
    rows = list(reading.ids.subjects(records).values())
    if len(rows) == len(records.ids):
        return records
    log.warning("%s: id_pattern leaves out %d subject(s).", records.file, len(records.ids) - len(rows))
    return replace(records, ids=[records.ids[row] for row in rows], values=records.values[rows])


def read_cohort(features_path: Path, outcomes_path: Path, reading: Reading) -> Cohort:
    """Read both files, and join them by subject."""
    with open_sheet(outcomes_path, f"outcomes ({outcomes_path})") as sheet:
        outcome_table = read_cells(sheet)
    feature_table = read_features(features_path, reading)
    left, right = find_axes(feature_table, outcome_table, reading.ids)
    features = feature_table.records(left, reading.missing_values)
    outcomes = outcome_table.records(right, reading.missing_values)
    feature_rows, outcome_rows = reading.ids.subjects(features), reading.ids.subjects(outcomes)
    subjects, rows = _join(features, feature_rows, outcomes, outcome_rows)
    names, values = _outcome_values(
        outcomes, [outcome_rows[name] for name in subjects], reading.outcome_columns
    )

    usable = ~np.isnan(values).all(axis=1)
    if features.methylation:
        usable &= ~np.isnan(np.fmax.reduce(features.values, axis=1))[rows]
    else:
        features = _without(features, names)
    log.warning(
        "%s: %d subjects matched by id, of %d there and %d in %s%s.",
        *(features.file, len(subjects), len(feature_rows), len(outcome_rows), outcomes.file),
        "" if usable.all() else f"; {(~usable).sum()} of them are left out, having no values in one file",
    )
    kept = [subjects[at] for at in np.flatnonzero(usable)]
    return Cohort(kept, features, rows[usable], names, values[usable])


def _join(
    features: Records, feature_rows: dict[str, int], outcomes: Records, outcome_rows: dict[str, int]
) -> tuple[list[str], NDArray[np.intp]]:
    wanted = sorted(outcome_rows, key=lambda name: (loose(name), name))
    given = list(feature_rows)
    found = {name: given[at] for name, at in zip(wanted, match(wanted, given), strict=True) if at is not None}
    # One subject under two spellings could otherwise be trained on and tested on.
    spare = [name for name in wanted if name not in found] + sorted(set(given) - set(found.values()))
    spellings = Counter(map(loose, wanted)), Counter(map(loose, given))
    if unclear := [name for name in spare if all(side[loose(name)] for side in spellings)]:
        alike = dict.fromkeys(name for name in (*wanted, *given) if loose(name) == loose(unclear[0]))
        raise InputError(
            f"{features.file} or {outcomes.file} has duplicate ids that differ only in spelling, such as "
            f"{examples(alike)}. Keep one record per subject."
        )
    return list(found), np.array([feature_rows[name] for name in found.values()], dtype=np.intp)


def _outcome_values(
    outcomes: Records, rows: list[int], chosen: tuple[str, ...]
) -> tuple[list[str], NDArray[np.float64]]:
    places = match(chosen, outcomes.names)
    if absent := [name for name, place in zip(chosen, places, strict=True) if place is None]:
        raise InputError(
            f"outcome_columns: {outcomes.file} has no {examples(absent)}. "
            f"Its columns start {examples(outcomes.names)}."
        )
    columns, texts = {}, []
    for place in [place for place in places if place is not None] or range(len(outcomes.names)):
        name, cells = outcomes.names[place], list(outcomes.values[rows, place])
        values = numbers(_YES_NO.get(label(cell), cell) for cell in cells)
        odd = [
            at for at, cell in enumerate(cells) if np.isnan(values[at]) and label(cell) not in MISSING_NUMBER
        ]
        if odd and (chosen or not np.isnan(values).all()):
            raise InputError(
                f"{outcomes.file}: {cells[odd[0]][:40]!r} (subject {outcomes.ids[rows[odd[0]]]!r}, "
                f"column {name!r}) is no number. Correct it, list it under missing_values, "
                "or choose outcome_columns."
            )
        if np.isnan(values).all():
            texts.append(name)
        else:
            columns[name] = values
    if not columns:
        raise InputError(
            f"{outcomes.file} has no column of numbers, only {examples(texts)}. Code them as numbers."
        )
    if texts:
        log.warning(
            "%s: leaving out %d column(s) with no numbers: %s.", outcomes.file, len(texts), examples(texts)
        )
    return list(columns), np.stack(list(columns.values()), axis=1)


def _without(survey: Records, outcomes: list[str]) -> Records:
    """Drop the survey's copies of the outcomes, which would give the answers away."""
    copies = set(match(outcomes, survey.names)) - {None}
    if not copies:
        return survey
    names = [name for at, name in enumerate(survey.names) if at in copies]
    log.warning(
        "%s: leaving out %d column(s) that are outcomes: %s.", survey.file, len(names), examples(names)
    )
    kept = [at for at in range(len(survey.names)) if at not in copies]
    return replace(survey, names=[survey.names[at] for at in kept], values=survey.values[:, kept])
