"""From a text, Excel or Parquet file to its header and its cells as text."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pstl_lightning.datamodules.tables.cells import tidy
from pstl_lightning.datamodules.tables.header import (
    SECTION,
    TABLE_SECTION,
    Row,
    extra_rows,
    find_header,
    find_separator,
    split_rows,
)
from pstl_lightning.errors import InputError, cause_of, listed
from pstl_lightning.files import open_text

log = logging.getLogger(__name__)

MAX_CELLS = 5_000_000
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_BLOCK_CHARACTERS = 1 << 22
_HEAD_ROWS = 200
_UNREAD = {".xls", ".ods", ".rds", ".rda", ".rdata", ".sav", ".dta", ".idat", ".pkl", ".zip"}


@dataclass(frozen=True)
class Layout:
    """What the user said about a file. What is None is found, or refused if two readings are possible."""

    sep: str | None = None
    header: int | None = None
    """The row that names the columns, counted from 1."""
    sheet: str | None = None
    wording: str = "{option}: {value}"
    """How a message spells one of these options."""

    def __post_init__(self) -> None:
        if self.sep is not None and len(self.sep.replace("\\t", "\t")) != 1:
            raise InputError(f"sep is one character, or \\t for a tab, not {self.sep!r}.")

    def remedy(self, option: str, value: str) -> str:
        return self.wording.format(option=option, value=value)


@dataclass
class Sheet:
    """A table that is being read. Its rows can be taken once, by ``cells`` or by ``blocks``."""

    file: str
    header: Row
    head: list[Row]
    """The first rows below the header, from which the kind of table is told."""
    body: Iterator[Any]
    """Lists of lines if there is a ``sep``, else blocks of rows."""
    sep: str = ""
    preamble: str = field(default="", repr=False)
    """The ``!`` lines of a GEO series matrix."""

    def cells(self) -> pd.DataFrame:
        """Return every row that is not empty, as text without padding."""
        parts, size = [], 0
        for part in self.body:
            parts.append(part)
            size += len(part) * len(self.header)
            require_few_cells(size, self.file)
        rows = self._parse([*chain(*parts)]) if self.sep else chain(*(part.to_pylist() for part in parts))
        rows = [row for row in ([cell.strip() for cell in row] for row in rows) if any(row)]
        if not rows:
            raise InputError(f"{self.file} has a header and no rows. Export the table again.")
        return pd.DataFrame(rows, columns=self.header, dtype=object)

    def blocks(self) -> Iterator[pa.ListArray]:
        """Yield the rows of a large table, a few megabytes at a time. Cells may keep their quotes."""
        for part in self.body:
            if not self.sep:
                yield part
                continue
            # Unlike a CSV reader's, this costs no more for 187,000 columns than for as many rows.
            lines = pa.array([line for line in part if line[0] not in "\n!"], pa.string())
            rows = pc.split_pattern(pc.utf8_rtrim(lines, "\n"), self.sep)
            even = pc.all(pc.equal(pc.list_value_length(rows), len(self.header))).as_py()
            yield rows if even else _as_block(self._parse(part))

    def _parse(self, lines: list[str]) -> list[Row]:
        """Leave out notes of one cell, and refuse a row whose cells may have shifted."""
        width, rows = len(self.header), []
        room = range(max(width, 1 + max((line.count(self.sep) for line in lines), default=0)))
        options = {"names": room, "dtype": object, "keep_default_na": False, "skipinitialspace": True}
        stray = f"{self.file} has a quote that is not closed, or stands inside a cell"
        try:
            # This engine alone tells a short row from one that ends in empty cells.
            frame = pd.read_csv(io.StringIO("".join(lines)), sep=self.sep, engine="python", **options)
        except (pd.errors.ParserError, csv.Error) as error:
            odd = (line.strip() for line in lines if line.count('"') % 2 or re.search(r'" \w', line))
            raise InputError(
                f"{stray}, as in {listed(odd, 1, quoted=True)}. Remove it, or save as .xlsx."
            ) from error
        found = [[cell for cell in row if isinstance(cell, str)] for row in frame.to_numpy()]
        named = max(at for at, name in enumerate(self.header) if name) + 1
        widths = {width, named, np.bincount([0, *map(len, found)]).argmax()}
        notes = 0
        is_padded = any(f"{self.sep} " in line for line in lines if '"' not in line)
        for row in found:
            filled = [at for at, cell in enumerate(row) if cell.strip()]
            if any("\n" in cell and self._holds_rows(cell, at, is_padded) for at, cell in enumerate(row)):
                raise InputError(f"{stray}, in the row that starts {row[0][:60]!r}. Remove it.")
            if len(row) in widths and len(row) >= named and max(filled, default=0) < width:
                rows.append((row + [""] * width)[:width])
            elif len(filled) > 1:
                raise InputError(
                    f"{self.file}: the row that starts {row[0][:60]!r} has {len(row)} cells and the header "
                    f"{width}. Mend the row, quote cells that hold the separator, or fetch a cut file again."
                )
            else:
                notes += len(filled)
        if notes:
            log.warning("%s: leaving out %d line(s) of a single cell.", self.file, notes)
        return rows

    def _holds_rows(self, cell: str, column: int, is_padded: bool) -> bool:
        """Tell whether a cell runs from its column in one row to the same column in a later one.

        A separator before a space belongs to prose, unless the table's own are padded so.
        """
        text = cell if is_padded else cell.replace(f"{self.sep} ", "")
        first, *between, last = (line.count(self.sep) for line in text.split("\n"))
        in_a_row = len(self.header) - 1
        return in_a_row > 0 and (first, last) == (in_a_row - column, column) and set(between) <= {in_a_row}


def require_few_cells(count: int, file: str) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{file} has over {MAX_CELLS:,} cells. Keep the columns that you need.")


def read_table(path: Path, file: str, layout: Layout | None = None) -> pd.DataFrame:
    """Return a table's cells as text, under its header. ``file`` names it in messages.

    Column names may be empty or repeat. Example: ``read_table(Path("labels.csv"), "labels.csv")["label"]``.
    """
    with open_sheet(path, file, layout or Layout()) as sheet:
        return sheet.cells()


@contextmanager
def open_sheet(path: Path, file: str, layout: Layout) -> Iterator[Sheet]:
    """Open a text, gzip, Excel or Parquet table; ``file`` names it in messages."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise InputError(f"{file}: {suffix} files are not read. Save the table as CSV, .xlsx or Parquet.")
    try:
        if suffix in WORKBOOK_SUFFIXES:
            yield _excel(path, file, layout)
        elif suffix in {".parquet", ".pq"}:
            yield _parquet(path, file)
        else:
            with open_text(path, file) as text:
                yield _text(text, file, layout)
    except MemoryError:
        raise
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read ({cause_of(error)}). Save or download it again.") from error


def _text(text: TextIO, file: str, layout: Layout) -> Sheet:
    lines, preamble = [text.readline()], ""
    if lines[0].startswith(("!Series_", "!Sample_")):
        above = takewhile(lambda line: "!series_matrix_table_begin" not in line, iter(text.readline, ""))
        lines, preamble = [], "".join([*lines, *above])
    lines = [line for line in lines + text.readlines(_BLOCK_CHARACTERS) if line]
    lines += filter(None, (text.readline() for _ in range(8 - len(lines))))
    has_sections = bool(lines) and lines[0].lstrip('"').startswith("[Header]")
    if has_sections and layout.header is None:
        # Control probes may come first, and fill the rows in which the header is sought.
        start = next((at for at, line in enumerate(lines) if TABLE_SECTION.match(line.lstrip('"'))), 0)
        lines = [lines[0], *lines[start:]] if start > _HEAD_ROWS / 2 else lines
    first = [line for line in lines[: _HEAD_ROWS + (layout.header or 0)] if not preamble or line[0] != "!"]
    sep = (layout.sep or "").replace("\\t", "\t") or find_separator(first, file, layout.remedy("sep", "';'"))
    rows, ends = split_rows(first, sep)
    header, start = _header(rows, file, layout)
    below = takewhile(lambda row: not (has_sections and SECTION.fullmatch("".join(row))), rows[start:])
    head = [row for row in below if len(row) - row.count("") > 1]
    # R leaves out the name of the first column.
    if head and all(len(row) == len(header) + 1 for row in head[:5]) and any(row[-1].strip() for row in head):
        header = ["", *header]
    head = [(row + [""] * len(header))[: len(header)] for row in head]
    body = chain([lines[ends[start - 1] :]], iter(lambda: text.readlines(_BLOCK_CHARACTERS), []))
    return Sheet(file, header, head, _one_section(body, sep) if has_sections else body, sep, preamble)


def _one_section(blocks: Iterator[list[str]], sep: str) -> Iterator[list[str]]:
    """Stop where the next section begins, such as the control probes of a GenomeStudio report."""
    for lines in blocks:
        own = list(takewhile(lambda line: not SECTION.fullmatch(line.strip(f'{sep} "\n')), lines))
        if own:
            yield own
        if len(own) < len(lines):
            return


def _header(rows: list[Row], file: str, layout: Layout) -> tuple[Row, int]:
    """Return the columns' names, and the place of the first row of values."""
    if layout.header is None:
        at = find_header(rows, file, layout.remedy("header", "its row number"))
    elif not 0 <= (at := layout.header - 1) < len(rows) or not "".join(rows[at]).strip():
        raise InputError(f"header: {file} has no names in row {layout.header}. Rows count from 1.")
    start = at + 1 + extra_rows(rows[at:])
    if skipped := sum(any(row) for row in rows[:start]) - 1:
        log.warning("%s: row %d names the columns; leaving out %d row(s) beside it.", file, at + 1, skipped)
    return [tidy(cell) for cell in rows[at]], start


def _as_block(rows: list[Row]) -> pa.ListArray:
    return pa.array(rows, pa.list_(pa.string()))


def _excel(path: Path, file: str, layout: Layout) -> Sheet:
    try:
        book = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except MemoryError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, zlib, an XML parser or openpyxl.
        raise InputError(f"{file} cannot be read ({cause_of(error)}). Save or download it again.") from error
    if layout.sheet is None:
        tables = [name for name, sheet in book.items() if sheet.shape[1] > 1]
        names = [name for name in tables if len(book[name]) > 5] or tables or list(book)[:1]
    else:
        names = [name for name in book if name.strip().casefold() == layout.sheet.strip().casefold()]
    if len(names) != 1:
        remedy = layout.remedy("sheet", "its name")
        raise InputError(
            f"{file} has the sheets {listed(book, 20, quoted=True)}. To choose one, set {remedy}."
        )
    if len(book) > 1:
        log.warning("%s: reading the sheet %r.", file, names[0])
    rows = [["" if pd.isna(cell) else str(cell) for cell in row] for row in book[names[0]].to_numpy()]
    header, start = _header(rows[: _HEAD_ROWS + (layout.header or 0)], file, layout)
    body = [row for row in rows[start:] if any(row)]
    return Sheet(file, header, body[:_HEAD_ROWS], iter([_as_block(body)]))


def _parquet(path: Path, file: str) -> Sheet:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read()
    # pandas stores the index last, under a made-up name if it has none.
    index, names = (table.schema.pandas_metadata or {}).get("index_columns", []), table.column_names
    order = sorted(range(len(names)), key=lambda column: names[column] not in index)
    header = ["" if names[column].startswith("__index_level_") else tidy(names[column]) for column in order]

    def blocks() -> Iterator[pa.ListArray]:
        for batch in table.select(order).to_batches(max_chunksize=1 + 10_000_000 // len(header)):
            cells = pa.concat_arrays([column.cast(pa.string()) for column in batch.columns]).fill_null("")
            by_row = np.arange(len(cells)).reshape(len(header), -1).T.ravel()
            yield pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, len(header)), cells.take(by_row))

    rest = blocks()
    first = next(rest, _as_block([]))
    head = first[: min(_HEAD_ROWS, 8 + 500_000 // len(header))].to_pylist()
    return Sheet(file, header, head, chain([first], rest))
