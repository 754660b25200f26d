"""A table before it is known where its subject ids are, and the records that it gives once that is known."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.columns import ID_NAME, is_dates
from pstl_lightning.datamodules.health.formats import geo_samples, with_chip_ids
from pstl_lightning.datamodules.health.matrix_layout import CPG
from pstl_lightning.datamodules.tables.cells import ROW_NUMBER, counts_rows, is_number, tidy
from pstl_lightning.datamodules.tables.names import bare
from pstl_lightning.datamodules.tables.sheets import Sheet
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

SUMMARY = re.compile(
    r"(((grand|sub) ?)?totals?|sum|mean|average|median|count|min(imum)?|max(imum)?"
    r"|s\.?d|std?\.? ?dev\w*|std|\d\d%)[:.]?",
    re.IGNORECASE,
)
_DESIGN = re.compile(r"_[TB][CO]\d\d+$", re.IGNORECASE)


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
        return self.chosen or bool(ID_NAME.search(self.name))

    @cached_property
    def counts_rows(self) -> bool:
        return counts_rows(self.ids)

    @property
    def positional(self) -> bool:
        """Tell whether the ids count the rows and no name says that they are more than that."""
        return self.counts_rows and not self.chosen and bool(ROW_NUMBER.fullmatch(self.name))

    def may_be_values(self, other: "Axis") -> bool:
        """Tell whether these whole numbers, such as ages, could match the other's ids from 1 up by chance."""
        if not self.column or self.declared or bare(self.name) == bare(other.name):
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
    """One row of ``values`` per subject: betas for methylation, else text."""

    file: str
    ids: list[str]
    names: list[str]
    values: NDArray[Any]
    id_column: str = ""
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """The file's other columns of ids."""
    unused: dict[str, str] = field(default_factory=dict)
    """The columns that nothing is fitted on, each with its reason. An older model may still read them."""
    dropped: dict[str, str] = field(default_factory=dict)
    """The ids that were left out, each with its reason."""

    @property
    def methylation(self) -> bool:
        return bool(self.values.dtype != object)

    def take(self, rows: list[int]) -> "Records":
        """Return these rows. All of them, in order, need no copy."""
        if rows == list(range(len(self.ids))):
            return self
        aliases = {name: [ids[row] for row in rows] for name, ids in self.aliases.items()}
        return replace(self, ids=[self.ids[row] for row in rows], values=self.values[rows], aliases=aliases)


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
    sep: str = ""

    def records(self, axis: Axis) -> Records:
        """Return the table with a row for each subject on ``axis``, in the file's order."""
        text, columns = self.values.dtype == object, self.value_columns
        if axis.column is not None and text:
            columns = [at for at, cells in enumerate(self.values.T) if self.header[at] or any(cells)]
            columns.remove(axis.column)
        values, names = self.values[:, columns] if text else self.values, [self.header[at] for at in columns]
        if axis.column is None:
            names, values = self.row_names, values.T
        unused = {f"column {at + 1}": "no name" for at, name in enumerate(names) if not name}
        names = [name or f"column {at + 1}" for at, name in enumerate(names)]
        if text:
            names = _numbered(names)
        else:
            names, values = _averaged(names, values, self.file)
            skipped = set(range(len(self.header))) - {*columns, axis.column, 0}
            unused |= {self.header[at]: "no betas" for at in sorted(skipped)}
        others = [other for other in self.axes if (other.column is None) == (axis.column is None)]
        aliases = {
            other.name: other.ids for other in others if other.ids != axis.ids and not other.positional
        }
        dropped = _no_subjects(axis)
        if not names or len(dropped) == len(axis.ids):
            raise InputError(f"{self.file} holds no values. It needs a header, ids and a column of values.")
        reasons = {axis.ids[row] or f"(row {row + 1} of the values)": why for row, why in dropped.items()}
        records = Records(self.file, axis.ids, names, values, axis.name, aliases, unused, reasons)
        return records.take([row for row in range(len(axis.ids)) if row not in dropped])


def _no_subjects(axis: Axis) -> dict[int, str]:
    """Find rows without an id, repeated headers, and summaries: by name, or below ids that have digits."""
    end = len(axis.ids)
    while end and not re.search(r"\d", axis.ids[end - 1]):
        end -= 1
    numbered = end > 0.6 * len(axis.ids) and all(re.search(r"\d|^$", name) for name in axis.ids[:end])
    return {
        row: "a summary or a note" if name else "no id"
        for row, name in enumerate(axis.ids)
        if name in ("", axis.name) or SUMMARY.fullmatch(name) or (numbered and row >= end)
    }


def _numbered(names: list[str]) -> list[str]:
    """Call the second column of one name ``name (2)``."""
    found: dict[str, None] = {}
    for name in names:
        found[
            next(
                new for n in range(len(names) + 1) if (new := f"{name} ({n + 1})" if n else name) not in found
            )
        ] = None
    return list(found)


def probe(name: str) -> str:
    """Return a CpG's name on every array. EPICv2 adds the probe's design: ``cg00000029_TC21``."""
    return _DESIGN.sub("", name) if "_" in name else name


def _averaged(names: list[str], betas: NDArray[Any], file: str) -> tuple[list[str], NDArray[Any]]:
    names = list(map(probe, names))
    if len(set(names)) == len(names):
        return names, betas
    places = defaultdict(list)
    for at, name in enumerate(names):
        places[name].append(at)
    replicated = [found for found in places.values() if len(found) > 1]
    if other := next((found for found in replicated if not CPG.fullmatch(names[found[0]])), None):
        raise InputError(
            f"{file} has {len(other)} sites called {names[other[0]]!r}. Give each a name of its own, or name "
            "them by two columns, chr and pos."
        )
    log.warning("%s: averaging the replicate probes of %d CpG(s).", file, len(replicated))
    for found in replicated:
        with np.errstate(invalid="ignore"):
            betas[:, found[0]] = np.nansum(betas[:, found], 1) / np.isfinite(betas[:, found]).sum(1)
    return list(places), betas.T[[found[0] for found in places.values()]].T


def id_columns(header: list[str], columns: dict[int, list[str]]) -> list[Axis]:
    """Return the columns that could hold ids, likeliest first."""
    found = []
    for column, cells in columns.items():
        # Excel and pandas turn a column of whole numbers with a gap into 1.0, 2.0, ...
        axis = Axis([re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells], column, header[column])
        given = [cell for cell in axis.ids if cell]
        text, first = sum(map(is_number, given)) < len(given) / 2, not any(header[:column])
        distinct = len(set(given)) > len(cells) / 2
        whole = distinct and all(map(str.isdigit, given)) and (column == 0 or len(set(given)) == len(given))
        if given and (axis.declared or whole or (text and (first or distinct) and not is_dates(given))):
            late = (axis.counts_rows and not axis.declared, not distinct, not axis.declared)
            found.append(((*late, bare(axis.name) == "responseid"), axis))
    return [axis for _, axis in sorted(found, key=lambda pair: pair[0])]


def read_cells(sheet: Sheet) -> Table:
    """Read a survey or the outcomes. From a GEO series matrix, these are the samples' characteristics."""
    frame = with_chip_ids(geo_samples(sheet.preamble, sheet.file) if sheet.preamble else sheet.cells())
    header, cells = list(frame), np.frompyfunc(tidy, 1, 1)(frame.to_numpy(object))
    axes = id_columns(header, {column: list(cells[:, column]) for column in range(len(header))})
    names = next((axis for axis in axes if not axis.counts_rows and (axis.column or 0) < 2), None)
    if names is None or names.column is None:
        return Table(sheet.file, header, cells, axes, [], [], sheet.sep)
    columns = [column for column in range(names.column + 1, len(header)) if header[column]]
    axes.append(Axis([header[at] for at in columns]))
    return Table(sheet.file, header, cells, axes, names.ids, columns, sheet.sep)
