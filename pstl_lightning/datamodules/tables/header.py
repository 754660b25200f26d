"""Find a table's separator and header in its first rows, and refuse where two readings are possible."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from statistics import mode

from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, is_number, number, tidy
from pstl_lightning.errors import InputError, listed

Row = list[str]
SECTION = re.compile(r"\[.*\]")
TABLE_SECTION = re.compile(r"\[(data|sample methylation profile)\]", re.IGNORECASE)
_COLUMNS_SEEN = 200
_UNIT = re.compile(r"[(\[].*[)\]]|\w{1,4}/\w{1,4}|%|[kmn]?g|[cm]m|mmhg|years?|months?|days?", re.IGNORECASE)
_CODES = ('{"ImportId"', "CDE_ID:")
"""How the last header row of Qualtrics and of TCGA begins."""


def find_separator(lines: list[str], file: str, remedy: str) -> str:
    """Return the separator that splits most lines alike. Spaces are the last resort, since text has them."""
    lines = [re.sub(" +", " ", re.sub('"[^"]*"', "", line)) for line in lines if line.strip()]
    alike = {}
    for sep in "\t;,|":
        counts = Counter(line.count(sep) for line in lines)
        # R's header is one cell short.
        alike[sep] = max((n + (c > 1) * min(1, counts[c - 1]) for c, n in counts.items() if c), default=0)
    best, second = sorted(alike, key=alike.__getitem__, reverse=True)[:2]
    if alike[best] < len(lines) / 4 and all(" " in line for line in lines[-2:]):
        return " "
    if alike[best] == alike[second] > 0 and best != "\t":
        raise InputError(f"{file} splits into columns at {best!r} and at {second!r}. Set {remedy}.")
    return best


def split_rows(lines: list[str], sep: str) -> tuple[list[Row], list[int]]:
    """Return the rows of these lines, and the line at which each ends."""
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True)
    found = [(row, reader.line_num) for row in reader]
    return [row for row, _ in found], [end for _, end in found]


class NoTable(InputError):
    """The file has no columns to tell apart."""


def find_header(rows: list[Row], file: str, remedy: str) -> int:
    """Return the place of the row that names the columns, below any titles and export details."""
    rows = [[tidy(cell) for cell in row[:_COLUMNS_SEEN]] for row in rows]
    section = [at for at in _table_section(rows) if any(rows[at])]
    body = [rows[at] for at in section if _filled(rows[at]) > 1]
    if not body:
        raise NoTable(f"{file} holds no table. It needs a header, ids and at least one column of values.")
    shape = _Shape.of(body)
    at, *lower = _possible_headers(rows, section, shape)
    last_of_header = at + extra_rows(rows[at:])
    if rivals := [other for other in lower if other > last_of_header and shape.is_spanned_by(rows[other])]:
        raise InputError(
            f"{file}: {_shown(rows, at)} or {_shown(rows, rivals[-1])} could name the columns. Set {remedy}."
        )
    if any(number(cell.replace(",", ".")) % 1 > 0 for cell in rows[at]):
        raise InputError(f"{file}: row {at + 1} has numbers for names. Add a header, or set {remedy}.")
    return at


@dataclass(frozen=True)
class _Shape:
    """What a table's rows of values look like, judged by the lower half of those that were read."""

    width: int
    """The usual number of cells in a row."""
    used: list[int]
    """The columns that are mostly filled. The first has the ids."""
    numeric: list[int]
    id_forms: set[str]

    @classmethod
    def of(cls, body: list[Row]) -> "_Shape":
        columns = [[cell for cell in column if cell] for column in zip_longest(*body[len(body) // 2 :])]
        used = [at for at, column in enumerate(columns) if len(column) > len(body) / 4]
        numeric = [at for at in used if sum(map(is_number, columns[at])) > len(columns[at]) / 2]
        id_forms = set(map(_form, columns[used[0]])) if used else set()
        return cls(mode(map(len, reversed(body))), used, numeric, id_forms)

    def is_spanned_by(self, row: Row) -> bool:
        """Tell whether a row has a cell over most columns, unlike a title or a line such as "Date: ..."."""
        if _filled(row) == 1:  # The ids' column may have no name, as R and pandas write it.
            if len(self.used) != 2:
                return False
            return self.is_named_by(row) if row[0] else bool(self._cell(row, self.used[1]))
        if [cell.endswith(":") for cell in row if cell] == [True, False]:
            return False
        covered = sum(bool(self._cell(row, column)) for column in self.used[1:])
        return covered >= 0.75 * len(self.used[1:])

    def is_named_by(self, row: Row) -> bool:
        """Tell whether a row has words over the columns of numbers, and no id."""
        cells = [self._cell(row, column) for column in self.numeric]
        words = [cell for cell in cells if cell.casefold() not in MISSING_NUMBER]
        if len(words) <= len(self.numeric) / 2 or any(map(is_number, words)):
            return False
        return _form(self._cell(row, self.used[0])) not in self.id_forms

    def _cell(self, row: Row, column: int) -> str:
        at = column - 1 if len(row) == self.width - 1 else column  # R's header is one cell short.
        return row[at] if 0 <= at < len(row) else ""


def _table_section(rows: list[Row]) -> range:
    """Return the rows that hold the table. Illumina's files have sections, of which one does."""
    starts = [at for at, row in enumerate(rows) if SECTION.fullmatch("".join(row))]
    if not starts or "".join(rows[starts[0]]) != "[Header]":
        return range(len(rows))
    start = next((at for at in starts if TABLE_SECTION.fullmatch("".join(rows[at]))), starts[-1])
    return range(start + 1, next((at for at in starts if at > start), len(rows)))


def _possible_headers(rows: list[Row], section: list[int], shape: _Shape) -> list[int]:
    """Return the first row that spans the table, and the rows of names that follow it, without titles."""
    first = next((at for at in section if shape.is_spanned_by(rows[at])), section[0])
    below = (at for at in section if at > first and _filled(rows[at]) > 1)
    found = [first, *takewhile(lambda at: shape.is_named_by(rows[at]), below)]
    last = found[-1]
    # What a blank row parts from the table, or is narrower than it, is a title.
    joined = [at for at in found if all(any(row) for row in rows[at:last])]
    return [at for at in joined if _filled(rows[at]) > 1 and len(rows[at]) >= len(rows[last])] or joined


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _form(cell: str) -> str:
    """Return what ``P01`` and ``P17`` share."""
    return re.sub(r"\d+", "0", cell)


def _shown(rows: list[Row], at: int) -> str:
    return f"row {at + 1} ({listed(filter(None, rows[at]), 3, quoted=True)})"


def extra_rows(rows: list[Row]) -> int:
    """Return how many rows below the header, ``rows[0]``, hold its units, questions or codes."""
    for at, row in enumerate(rows[1:4], start=1):
        if row and row[0].startswith(_CODES):
            return at
    header, *below = ([tidy(cell) for cell in row[:_COLUMNS_SEEN]] for row in rows[:2])
    pairs = [pair for row in below for pair in zip(header, row, strict=False) if pair[1]]
    again = [re.sub(r"\W", "", name).casefold() == re.sub(r"\W", "", cell).casefold() for name, cell in pairs]
    units = [bool(_UNIT.fullmatch(cell)) and cell.casefold() not in MISSING_NUMBER for _, cell in pairs]
    no_digits = not any(is_number(cell) or re.search(r"\d\d", cell) for _, cell in pairs)
    return int((sum(again) > 1 and again[0]) or (no_digits and sum(units) > len(units) / 2))
