"""Read features and outcomes, and join them by subject."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health import leaks
from pstl_lightning.datamodules.health.columns import CHOICES, Notation, bookkeeping, decimal_marks
from pstl_lightning.datamodules.health.methylation import looks_like_methylation, read_methylation
from pstl_lightning.datamodules.health.subject_ids import (
    FileRole,
    IdRules,
    find_axes,
    for_file,
    match_pseudonyms,
    pseudonym,
)
from pstl_lightning.datamodules.health.table import Records, Table, probe, read_cells
from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, label, numbers
from pstl_lightning.datamodules.tables.names import loose, match
from pstl_lightning.datamodules.tables.sheets import Layout, open_sheet
from pstl_lightning.errors import InputError, listed
from pstl_lightning.linking import link

log = logging.getLogger(__name__)

Kind = Literal["survey", "methylation"]
_YES_NO = {"yes": "1", "y": "1", "true": "1", "no": "0", "n": "0", "false": "0"}


@dataclass(frozen=True)
class Reading:
    """How the files are to be read; see ``HealthDataModule`` for the meanings."""

    kind: Kind | None = None
    outcome_columns: Sequence[str] = ()
    feature_columns: Sequence[str] = ()
    missing_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    ids: IdRules = field(default_factory=IdRules)
    sep: Any = None
    decimal: Any = None
    header: Any = None
    sheet: Any = None
    group: str | None = None
    group_optional: bool = False
    """Whether ``group`` is the target's, which a source from another cohort need not have."""

    def table(self, path: Path, role: FileRole) -> Table:
        """Read a survey, a methylation matrix or the outcomes."""
        sep, header, sheet = (for_file(getattr(self, name), role) for name in ("sep", "header", "sheet"))
        layout = Layout(
            sep, header, None if sheet is None else str(sheet), f"{{option}}: {{{{{role}: {{value}}}}}}"
        )
        with open_sheet(path, f"{role} ({path})", layout) as opened:
            kind = self.kind if role == "features" else "survey"
            if kind == "methylation" or (kind is None and looks_like_methylation(opened)):
                return read_methylation(opened, self.missing_values.get("*", ()), declared=kind is not None)
            return read_cells(opened)

    def standardised(self, records: Records, role: FileRole, sep: str, wanted: Iterable[str]) -> Records:
        """Return the records with the numbers and gaps of the ``wanted`` columns spelled one way."""
        marks, values = decimal_marks(records.values, sep), records.values.copy()
        decimal, remedy = for_file(self.decimal, role), f"decimal: {{{role}: ','}}"
        notation = Notation(records.file, self.missing_values, decimal, remedy, marks)
        for at in {*match(list(wanted), records.names)} - {None}:
            assert at is not None
            values[:, at] = notation.standardise(records.names[at], values[:, at].tolist())
        return replace(records, values=values)


@dataclass(frozen=True, eq=False)
class Cohort:
    """The subjects that have both features and an outcome, in the order of their ids."""

    subjects: list[str]
    features: Records
    rows: NDArray[np.intp]
    """Each subject's row in ``features``, which is too large to copy into order."""
    outcome_records: Records
    outcome_names: list[str]
    outcomes: NDArray[np.float64]
    """Subjects by outcomes, NaN where missing."""
    families: dict[str, list[str]]
    """By column or pattern, the name of each subject's group."""
    groups: list[int]
    """A number per subject, shared by those that stay on one side of a split."""

    def find(self, pseudonyms: Sequence[str]) -> list[int | None]:
        """Return each subject's place, also if another of the outcomes' id columns named it."""
        found: list[int | None] = [None] * len(pseudonyms)
        for given in self._pseudonyms:
            further = match_pseudonyms(pseudonyms, given)
            found = [new if old is None else old for old, new in zip(found, further, strict=True)]
        return found

    def places(self, subjects: Sequence[str]) -> list[int]:
        """Return the places of those of ``subjects`` that are in this cohort."""
        return [place for place in self.find(list(map(pseudonym, subjects))) if place is not None]

    @cached_property
    def _pseudonyms(self) -> list[list[str]]:
        # A column that holds other subjects' ids, such as a twin's, is no second name.
        others = [ids for ids in self.outcome_records.aliases.values() if not set(ids) & set(self.subjects)]
        return [list(map(pseudonym, ids)) for ids in (self.subjects, *others)]


def read_new_subjects(path: Path, reading: Reading, names: list[str], id_column: str = "") -> Records:
    """Read features that have no outcomes. The ``names`` that a network reads show the orientation."""
    table = reading.table(path, "features")
    names = list(map(probe, names)) if table.values.dtype != object else names
    across, down = (
        sum(at is not None for at in match(names, list(map(probe, side))))
        for side in (table.header, table.row_names)
    )
    axes = reading.ids.axes(table, "features")
    axes = [axis for axis in axes if (axis.column is None) == (down > across)] or axes
    axis = next((axis for axis in axes if id_column and loose(axis.name) == loose(id_column)), axes[0])
    if not axis.chosen and axis.name and match([axis.name], names) != [None]:
        raise InputError(f"{table.file} has no column of subject ids. Add one, or name it with id_column.")
    records = table.records(axis)
    rows = list(reading.ids.subjects(records).values())
    left_out = len(axis.ids) - len(rows)
    log.warning(
        "%s: %d subjects, named by its %s; %d other row(s) left out.", table.file, len(rows), axis, left_out
    )
    records = records.take(rows)
    return records if records.methylation else reading.standardised(records, "features", table.sep, names)


def read_cohort(features_path: Path, outcomes_path: Path, reading: Reading) -> Cohort:
    """Read both files, join them by subject, and say what is left out."""
    outcome_table, feature_table = (
        reading.table(outcomes_path, "outcomes"),
        reading.table(features_path, "features"),
    )
    left, right = find_axes(feature_table, outcome_table, reading.ids)
    features = _screened(feature_table.records(left), "feature_columns", reading)
    outcomes = _screened(outcome_table.records(right), "outcome_columns", reading)
    feature_rows, outcome_rows = reading.ids.subjects(features), reading.ids.subjects(outcomes)
    subjects, rows = _join(features, feature_rows, outcomes, outcome_rows)
    places = [outcome_rows[name] for name in subjects]
    _drop_unmatched(features, feature_rows, rows.tolist(), "outcomes")
    _drop_unmatched(outcomes, outcome_rows, places, "features")

    outcomes = reading.standardised(outcomes.take(places), "outcomes", outcome_table.sep, _used(outcomes))
    names, values = _outcome_values(outcomes, reading.outcome_columns)
    if not features.methylation:
        features, rows = features.take(rows.tolist()), np.arange(len(rows))
        features = reading.standardised(features, "features", feature_table.sep, _used(features))
    empty, lack = _without_values(features, rows)
    unmeasured = np.isnan(values).all(axis=1)
    features.dropped.update({features.ids[row]: lack for row in rows[empty]})
    outcomes.dropped.update({outcomes.ids[row]: "no outcome" for row in np.flatnonzero(unmeasured)})
    kept = np.flatnonzero(~empty & ~unmeasured).tolist()
    if not kept:
        raise InputError(f"No subject has values in both {features.file} and {outcomes.file}. Check them.")
    subjects, rows, values, outcomes = (
        [subjects[at] for at in kept],
        rows[kept],
        values[kept],
        outcomes.take(kept),
    )
    features.unused.update(leaks.outcome_copies(features, rows, names, values))

    log.warning(
        "%s: %d subjects matched by id, of %d in its %s and %d in the %s of %s.",
        *(features.file, len(places), len(feature_rows), left, len(outcome_rows), right, outcomes.file),
    )
    _report(features)
    _report(outcomes)
    log.warning("%s: %d outcome(s): %s.", outcomes.file, len(names), listed(names, 10, quoted=True))
    return Cohort(
        subjects,
        features,
        rows,
        outcomes,
        names,
        values,
        *_groups(subjects, features, rows, outcomes, reading),
    )


def _drop_unmatched(records: Records, subjects: dict[str, int], matched: list[int], other: str) -> None:
    named = set(subjects.values())
    for row in sorted(set(range(len(records.ids))) - set(matched)):
        records.dropped[records.ids[row]] = f"not in the {other}" if row in named else "id_pattern"


def _without_values(features: Records, rows: NDArray[np.intp]) -> tuple[NDArray[np.bool_], str]:
    """Return which of these rows are failed arrays or blank surveys, and that in words."""
    if features.methylation:
        blocks = np.array_split(features.values, 64, axis=1)
        given = np.sum([np.count_nonzero(~np.isnan(block), axis=1) for block in blocks], axis=0)[rows]
        return (given == 0) | (given < np.median(given) / 2), "most of its betas are missing"
    asked = [at for at, name in enumerate(features.names) if name not in features.unused]
    return (features.values[rows][:, asked] == "").all(1) & bool(asked), "no answers"


def _used(records: Records) -> list[str]:
    return [name for name in records.names if name not in records.unused]


def _screened(records: Records, option: str, reading: Reading) -> Records:
    """Mark the columns that the user did not choose or, without a choice, those that measure nothing."""
    chosen = getattr(reading, option)
    places = match(chosen, records.names)
    if absent := [name for name, place in zip(chosen, places, strict=True) if place is None]:
        raise InputError(
            f"{option}: {records.file} has no {listed(absent, 3, quoted=True)}. "
            f"Its columns start {listed(records.names, 3, quoted=True)}."
        )
    if chosen:
        wanted = set(places)
        unused = {name: option for at, name in enumerate(records.names) if at not in wanted}
        return replace(records, unused=unused)
    if not records.methylation:
        records.unused.update(bookkeeping(records.names, records.values, records.ids, records.id_column))
        if reading.group and (at := match([reading.group], records.names)[0]) is not None:
            records.unused[records.names[at]] = "group"
    return records


def _report(records: Records) -> None:
    """Give counts and no ids, since trackers keep what a run prints."""
    for reason, count in Counter(records.dropped.values()).items():
        log.warning("%s: leaving out %d row(s): %s.", records.file, count, reason)
    columns = defaultdict(list)
    for name, reason in records.unused.items():
        columns[reason].append(name)
    for reason, names in columns.items():
        shown = "" if records.methylation else f": {listed(names, 10, quoted=True)}"
        log.warning("%s: leaving out %d column(s) (%s)%s.", records.file, len(names), reason, shown)


def _groups(
    subjects: list[str], features: Records, rows: NDArray[np.intp], outcomes: Records, reading: Reading
) -> tuple[dict[str, list[str]], list[int]]:
    tables = [outcomes] if features.methylation else [outcomes, features.take(rows.tolist())]
    families = leaks.people(tables)
    if reading.group and (named := leaks.families(reading.group, subjects, tables)):
        families[reading.group] = named
    elif reading.group and not reading.group_optional:
        raise InputError(
            f"group: {reading.group!r} is no column of {outcomes.file}, and as a pattern it matches no id, "
            f"such as {listed(subjects, 3, quoted=True)}. Correct it, or add the column."
        )
    pairs = leaks.near_identical(features.values, rows) if features.methylation else []
    labellings = [[label or None for label in labels] for labels in families.values()]
    groups = link(len(subjects), labellings, pairs).tolist()
    if sizes := [size for size in Counter(groups).values() if size > 1]:
        causes = ", ".join([*map(repr, families), *["near-identical profiles"] * bool(pairs)])
        log.warning(
            "%s: keeping %d subjects together in %d group(s), by %s.",
            features.file,
            sum(sizes),
            len(sizes),
            causes,
        )
    return families, groups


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
            f"{listed(alike, 3, quoted=True)}. Keep one record per subject."
        )
    return list(found), np.array([feature_rows[name] for name in found.values()], dtype=np.intp)


def _outcome_values(outcomes: Records, chosen: Sequence[str]) -> tuple[list[str], NDArray[np.float64]]:
    columns = {}
    for place in match(chosen or _used(outcomes), outcomes.names):
        assert place is not None
        name, cells = outcomes.names[place], list(outcomes.values[:, place])
        values = numbers(_YES_NO.get(label(cell), cell) for cell in cells)
        odd = [
            at for at, cell in enumerate(cells) if np.isnan(values[at]) and label(cell) not in MISSING_NUMBER
        ]
        # Free text and lists of choices hold a lone number now and then.
        words = np.isfinite(values).sum() < len(odd) / 3 or all(CHOICES.fullmatch(cells[at]) for at in odd)
        if odd and (chosen or not words):
            raise InputError(
                f"{outcomes.file}: {cells[odd[0]][:40]!r} (subject {outcomes.ids[odd[0]]!r}, "
                f"column {name!r}) is no number. Correct it, list it under missing_values, "
                "or choose outcome_columns."
            )
        if odd or np.isnan(values).all():
            outcomes.unused[name] = "no numbers"
        else:
            columns[name] = values
    if not columns:
        raise InputError(
            f"{outcomes.file} has no column of numbers, only {listed(outcomes.unused, 3, quoted=True)}. "
            "Code them as numbers, or choose outcome_columns."
        )
    return list(columns), np.stack(list(columns.values()), axis=1)
