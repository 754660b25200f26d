"""A table before it is known where its subject ids are, and the records that it gives once that is known."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.tables.cells import examples, is_number, standardise, tidy
from pstl_lightning.datamodules.health.tables.sheets import Sheet
from pstl_lightning.errors import InputError

MAX_CELLS = 5_000_000
_ID_NAME = re.compile(
    r"(^|[\W_])(id|uuid|barcode|accession)([\W_]|$)|^(sample|subject|patient|participant)[\W_]?(id|name|no)?$",
    re.IGNORECASE,
)
_ROW_NUMBER = re.compile(r"unnamed: \d+|x|\.*\d*|#|n|no\.?|nr\.?|number|index|row.*", re.IGNORECASE)
_NO_SUBJECT = re.compile(r"(grand )?totals?:?|sum|mean|average|CDE_ID:.*|", re.IGNORECASE)


@dataclass(frozen=True)
class Axis:
    """A place where the subject ids may be: the header, or one column."""

    ids: list[str]
    column: int | None = None
    name: str = ""
    chosen: bool = False
    """Whether the user named this column."""

    def __str__(self) -> str:
        return "header" if self.column is None else f"column {self.name or self.column + 1!r}"

    @property
    def declared(self) -> bool:
        """Tell whether the column's name, or the user, says that it holds ids."""
        return self.chosen or bool(_ID_NAME.search(self.name))

    @cached_property
    def counts_rows(self) -> bool:
        """Tell whether the ids are 0, 1, 2, ... or 1, 2, 3, ..., and so may be mere positions."""
        return any(self.ids == [str(first + at) for at in range(len(self.ids))] for first in (0, 1))

    @property
    def positional(self) -> bool:
        """Tell whether the ids count the rows and no name says that they are more than that."""
        return self.counts_rows and not self.chosen and bool(_ROW_NUMBER.fullmatch(self.name))

    def may_be_values(self, other: "Axis") -> bool:
        """Tell whether these whole numbers, such as ages, could match the other's ids from 1 up by chance."""
        if not self.column or self.declared or self.name.casefold() == other.name.casefold():
            return False
        small = any(name.isdecimal() and len(name) < 9 and int(name) <= len(self.ids) for name in other.ids)
        return small and all(map(str.isdigit, filter(None, self.ids)))

    def numbers_rows(self, axes: list["Axis"]) -> bool:
        """Tell whether this column only numbers the rows, as R and pandas do, beside a column of real ids."""
        if self.column is None or self.declared or not all(map(str.isdigit, self.ids)):
            return False
        others = [axis for axis in axes if axis.column not in (None, self.column)]
        if self.positional and any(axis.column == 1 and axis.ids[0].isdigit() for axis in others):
            return True
        return (self.counts_rows or not self.name) and any(axis.declared for axis in others)


@dataclass(frozen=True)
class Records:
    """One row of ``values`` per subject: betas for methylation, else text with missing values empty."""

    file: str
    ids: list[str]
    names: list[str]
    values: NDArray[Any]

    @property
    def methylation(self) -> bool:
        return bool(self.values.dtype != object)


@dataclass(frozen=True)
class Table:
    """The values of a file, with the places where its ids may be, likeliest first."""

    file: str
    header: list[str]
    values: NDArray[Any]
    axes: list[Axis]
    row_names: list[str]
    """What the rows are called if the header holds the subjects."""
    value_columns: list[int]
    """The places in the header that hold values, not names of rows."""

    def records(self, axis: Axis, missing: Sequence[str] = ()) -> Records:
        """Return the table with a row for each id on ``axis``, in the file's order."""
        text = self.values.dtype == object
        columns = self.value_columns
        if axis.column is None:
            names, values = self.row_names, (self.values[:, columns] if text else self.values).T
        elif text:
            other_ids = {other.column for other in self.axes if other.declared or other.counts_rows}
            columns = [
                at for at, name in enumerate(self.header) if name and at not in {axis.column, *other_ids}
            ]
            names, values = [self.header[column] for column in columns], self.values[:, columns]
        else:
            names, values = [self.header[column] for column in columns], self.values
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(
                f"{self.file} repeats the names {examples(repeated)}. Keep one of each, or rename."
            )
        # Rows of units, totals and further headers are no subjects.
        keep = [
            at for at, name in enumerate(axis.ids) if name != axis.name and not _NO_SUBJECT.fullmatch(name)
        ]
        if len(keep) < len(values):
            values = values[keep]
        if not names or not keep:
            raise InputError(f"{self.file} holds no values. It needs a header, ids and a column of values.")
        ids = [axis.ids[at] for at in keep]
        return Records(self.file, ids, names, standardise(values, missing, self.file) if text else values)


def id_columns(header: list[str], columns: dict[int, list[str]]) -> list[Axis]:
    """Return the columns that could hold ids, likeliest first. Numbers must come first or be called ids."""
    found = []
    for column, cells in columns.items():
        # Excel and pandas turn a column of whole numbers with a gap into 1.0, 2.0, ...
        axis = Axis([re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells], column, header[column])
        given = [cell for cell in axis.ids if cell]
        text = sum(map(is_number, given)) < len(given) / 2
        distinct = len(set(given)) > len(cells) / 2
        whole = distinct and all(map(str.isdigit, given))
        first = not any(header[:column]) and (
            text or (whole and (column == 0 or len(set(given)) == len(given)))
        )
        if given and (axis.declared or first or (text and distinct)):
            found.append(axis)
    return sorted(found, key=lambda axis: (axis.counts_rows and not axis.declared, not axis.declared))


def read_cells(sheet: Sheet) -> Table:
    """Read a survey or the outcomes. From a GEO series matrix, these are the samples' characteristics."""
    header, rows = _characteristics(sheet.samples) if sheet.samples else (sheet.header, _rows(sheet))
    if not rows:
        raise InputError(f"{sheet.file} has a header and no rows. Export the table again.")
    cells = np.array(rows, dtype=object)
    axes = id_columns(header, {column: list(cells[:, column]) for column in range(len(header))})
    names = next((axis for axis in axes if not axis.counts_rows and (axis.column or 0) < 2), None)
    if names is None or names.column is None:
        return Table(sheet.file, header, cells, axes, [], [])
    columns = [column for column in range(names.column + 1, len(header)) if header[column]]
    return Table(sheet.file, header, cells, [*axes, Axis([header[at] for at in columns])], names.ids, columns)


def _rows(sheet: Sheet) -> list[list[str]]:
    rows: list[list[str]] = []
    for block in sheet.blocks:
        if (len(rows) + len(block)) * len(sheet.header) > MAX_CELLS:
            raise InputError(
                f"{sheet.file} has over {MAX_CELLS:,} cells, the limit for a survey or outcomes. "
                "If it is a methylation matrix, give it as features and set kind: methylation."
            )
        rows += [row for row in ([tidy(cell) for cell in row] for row in block.to_pylist()) if any(row)]
    return rows


def _characteristics(lines: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """Turn GEO's ``key: value`` cells, whose keys need not line up between samples, into columns."""
    ids = next((line[1:] for line in lines if line[0] == "!Sample_geo_accession"), [])
    samples: list[dict[str, str]] = [{"geo_accession": name} for name in ids]
    for line in lines:
        if line[0].startswith("!Sample_characteristics"):
            for sample, cell in zip(samples, line[1:], strict=False):
                key, _, value = cell.partition(": ")
                if value:
                    sample[tidy(key)] = tidy(value)
    header = list(dict.fromkeys(key for sample in samples for key in sample))
    return header, [[sample.get(key, "") for key in header] for sample in samples]
