"""Find each table's subject ids and match them. Nothing is ever joined by position."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pstl_lightning.datamodules.health.formats import CHIP_ID
from pstl_lightning.datamodules.health.table import Axis, Records, Table
from pstl_lightning.datamodules.tables.names import bare, loose, match
from pstl_lightning.errors import InputError, listed

FileRole = Literal["features", "outcomes"]
TCGA_PATTERN = r"(TCGA.\w\w.\w{4})(?:.01|$)"


def digest(text: str) -> str:
    """Return a hash by which ``text`` can be recognised but not read."""
    return hashlib.blake2b(text.encode(), digest_size=8, person=b"pstl_lightning").hexdigest()


def pseudonym(name: str) -> str:
    """Return what a checkpoint keeps of a subject's id: hashes of its loose and its exact spelling."""
    return f"{digest(loose(name))}:{digest(name)}"


def match_pseudonyms(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """Return what ``match`` would for the ids behind these."""
    return match(wanted, given, lambda name: name.partition(":")[0])


def for_file(option: Any, role: FileRole) -> Any:
    """Return one file's part of an option, which is a value for both files or a mapping by file."""
    return option.get(role) if isinstance(option, Mapping) else option


@dataclass(frozen=True)
class IdRules:
    """What the user said about the ids; see ``HealthDataModule`` for the meanings."""

    id_column: Mapping[FileRole, str] | str | None = None
    id_pattern: str | None = None
    subjects_in: Literal["rows", "columns"] | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.id_pattern or "")
        except re.error as error:
            raise InputError(f"id_pattern is no regular expression ({error}). Correct it.") from error

    def cut(self, name: str) -> str:
        """Return the part of an id that names the subject, or nothing if the id is to be left out."""
        if self.id_pattern is None:
            return name
        found = re.match(self.id_pattern, name)
        return (found.group(min(1, found.re.groups)) or "") if found else ""

    def axes(self, table: Table, role: FileRole) -> list[Axis]:
        """Return the places in ``table`` that the user's options leave for its ids."""
        axes, name = table.axes, for_file(self.id_column, role)
        column = match([name], table.header)[0] if name else None
        if column is None and name and isinstance(self.id_column, Mapping):
            raise InputError(f"id_column: {table.file} has no column {name!r}. Correct the name.")
        if column is not None:
            named = [axis for axis in axes if axis.column == column]
            if not named and table.values.dtype == object:
                named = [Axis(list(table.values[:, column]), column, table.header[column])]
            axes = [replace(axis, chosen=True) for axis in named] or axes
        if role == "features" and self.subjects_in:
            axes = [axis for axis in axes if (axis.column is None) == (self.subjects_in == "columns")]
        if not axes:
            remedy = "Correct subjects_in" if table.axes else "Add one, or name it with id_column"
            raise InputError(
                f"{table.file} has no column of subject ids; its header starts "
                f"{listed(table.header, 3, quoted=True)}. {remedy}."
            )
        return axes

    def subjects(self, records: Records) -> dict[str, int]:
        """Return each subject's row, and refuse a subject that has two."""
        rows = defaultdict(list)
        for row, name in enumerate(records.ids):
            if subject := self.cut(name):
                rows[subject].append(row)
        if twice := [found for found in rows.values() if len(found) > 1]:
            shown = listed(
                dict.fromkeys(records.ids[row] for found in twice for row in found), 3, quoted=True
            )
            raise InputError(
                f"{records.file} has duplicate ids: {len(twice)} subject(s) occur more than once, "
                f"such as {shown}. Keep one record per subject, or name another id_column."
            )
        if not rows:
            raise InputError(
                f"id_pattern matches no id in {records.file}, such as {listed(records.ids, 3, quoted=True)}."
            )
        return {subject: found[0] for subject, found in rows.items()}


def find_axes(features: Table, outcomes: Table, rules: IdRules) -> tuple[Axis, Axis]:
    """Return the places, one in each table, that share the most ids."""
    lefts, rights = rules.axes(features, "features"), rules.axes(outcomes, "outcomes")
    if rules.id_column and not any(axis.chosen for axis in (*lefts, *rights)):
        raise InputError(f"id_column: neither file has a column {rules.id_column!r}. Correct the name.")
    keys = {id(axis): {loose(rules.cut(name)) for name in axis.ids} - {""} for axis in (*lefts, *rights)}
    pairs = [
        (left, right, shared)
        for left in lefts
        for right in rights
        # Two headers share the names of variables, unless one of them is known to hold subjects.
        if (shared := keys[id(left)] & keys[id(right)])
        and not (left.column is None and right.column is None and len(lefts) > 1 and len(shared) < 10)
        and not (left.numbers_rows(lefts) or right.numbers_rows(rights))
        and not (left.positional and right.positional)
        and not (left.may_be_values(right) or right.may_be_values(left))
    ]
    if not pairs:
        raise _nothing_shared(features, lefts[0], outcomes, rights[0], rights[-1])
    left, right, shared = max(pairs, key=lambda pair: _evidence(*pair))
    joined = _joined(left, right, rules)
    for other, another, also in pairs:
        if (
            another is right
            and (other.column is None) != (left.column is None)
            and len(also) > len(shared) / 2
        ):
            raise InputError(
                f"{features.file}: the orientation is ambiguous, since both its {left} and its {other} "
                f"hold ids of the outcomes, such as {listed(sorted(also), 3, quoted=True)}. "
                "Set subjects_in to rows or columns."
            )
        alike = _evidence(other, another, also)[:2] == _evidence(left, right, shared)[:2]
        if (
            alike
            and len(also) > 0.9 * len(shared)
            and (other.column is None, another.column is None) == (left.column is None, right.column is None)
        ):
            rival = _joined(other, another, rules)
            if any(joined.get(row, place) != place for row, place in rival.items()):
                raise InputError(
                    f"{features.file} and {outcomes.file} pair their subjects one way by {left} and {right}, "
                    f"and another by {other} and {another}. Set id_column."
                )
    return left, right


def _evidence(left: Axis, right: Axis, shared: set[str]) -> tuple[bool, bool, int]:
    """Rank a pair: real ids before row numbers, then a full column that both files name alike."""
    named_alike = (
        bare(left.name) == bare(right.name) != "" and len(shared) > min(len(left.ids), len(right.ids)) / 2
    )
    return not (left.counts_rows and right.counts_rows), named_alike and left.declared, len(shared)


def _joined(left: Axis, right: Axis, rules: IdRules) -> dict[int, int]:
    """Return the right row of each left row, for the ids that occur once on the right."""
    ours, theirs = ([loose(rules.cut(name)) for name in axis.ids] for axis in (left, right))
    counts = Counter(theirs)
    places = {key: at for at, key in enumerate(theirs) if key and counts[key] == 1}
    return {row: places[key] for row, key in enumerate(ours) if key in places}


def _nothing_shared(features: Table, left: Axis, outcomes: Table, right: Axis, other: Axis) -> InputError:
    shown = f"{right} has {listed(right.ids, 3, quoted=True)}"
    if other.column is None and other is not right:
        shown += f"; its header has {listed(other.ids, 3, quoted=True)}"
    remedy = "Give both files the same ids, name their column with id_column, or cut them with id_pattern"
    if left.counts_rows and right.counts_rows:
        remedy = "Row numbers are no ids. If these are ids, call their column sample_id"
    elif CHIP_ID in outcomes.header and not any(outcomes.values[:, outcomes.header.index(CHIP_ID)]):
        remedy = "Its Sentrix ids are not whole: Excel writes them as 2.0E+11 unless they are saved as text"
    elif any(name.startswith("TCGA") for name in left.ids[:5]):
        remedy = f"For TCGA's primary tumours, set id_pattern: '{TCGA_PATTERN}'"
    return InputError(
        f"{features.file} and {outcomes.file} share no subject ids. The first's {left} has "
        f"{listed(left.ids, 3, quoted=True)}; the second's {shown}. {remedy}."
    )
