"""From a file to a table with every row, in order.

Prose holds quotes, separators and line breaks, so nothing is guessed from the cells. The known name of the
texts' column tells the separator, the sheet and the header.
"""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pstl_lightning.datamodules.labels import Column, LabelTable, read_label_table
from pstl_lightning.datamodules.labels.exports import RECORD_SUFFIXES
from pstl_lightning.datamodules.tables import Layout
from pstl_lightning.datamodules.tables.cells import tidy
from pstl_lightning.datamodules.tables.names import loose
from pstl_lightning.datamodules.tables.sheets import WORKBOOK_SUFFIXES
from pstl_lightning.errors import InputError, cause_of, enough_memory, listed
from pstl_lightning.files import open_text

Row = Sequence[Any]
_SEPARATORS = ",\t;|"
_TITLE_ROWS = 20
_LONGEST_CELL = 2**31 - 1


def read_text_table(path: Path, text_column: str, sheet: str | None = None) -> LabelTable:
    """Read CSV, TSV, Excel, Parquet, JSON or JSON lines. A row whose text is empty stays."""
    suffix = path.suffix.lower()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a table of texts, such as a CSV file.")
    if suffix in RECORD_SUFFIXES:
        return read_label_table(path, Layout())
    try:
        with enough_memory(path):
            if suffix in WORKBOOK_SUFFIXES:
                header, *rows = _workbook(path, text_column, sheet)
            elif suffix in (".parquet", ".pq"):
                header, *rows = _parquet(path)
            else:
                header, *rows = _delimited(path, text_column)
    except InputError:
        raise
    except Exception as error:  # A damaged file fails in zipfile, an XML parser, openpyxl or Arrow.
        raise InputError(f"{path} cannot be read ({cause_of(error)}). Save or download it again.") from error
    if not rows:
        raise InputError(f"{path} has no rows below its header. Export the table again.")
    columns = [Column(tidy(_cell(name)), [_cell(row[at]) for row in rows]) for at, name in enumerate(header)]
    return LabelTable(str(path), columns)


def _cell(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if pd.isna(value) else str(value).strip()


def _names(row: Iterable[object], column: str) -> bool:
    return any(loose(tidy(_cell(cell))) == loose(tidy(column)) for cell in row)


def _parquet(path: Path) -> list[Row]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read()
    return [table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)]


def _workbook(path: Path, text_column: str, sheet: str | None) -> list[Row]:
    book = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    sheets = {name: frame.to_numpy().tolist() for name, frame in book.items()}
    if sheet is not None:
        sheets = {name: rows for name, rows in sheets.items() if loose(name) == loose(sheet)}
    tables = []
    for rows in sheets.values():
        headers = [at for at, row in enumerate(rows[:_TITLE_ROWS]) if _names(row, text_column)]
        tables += [rows[at:] for at in headers[:1]]
    tables = tables or [rows for rows in sheets.values() if rows]
    if len(tables) != 1:
        raise InputError(
            f"{path}: cannot tell which of the sheets {listed(book, 20, quoted=True)} has the column "
            f"{text_column!r}. Give its name as sheet, or another text_column."
        )
    return list(tables[0])


def _delimited(path: Path, text_column: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with open_text(path) as file:
        lines = file.readlines()
    while lines and not lines[-1].rstrip("\n"):
        lines.pop()
    if not lines:
        raise InputError(f"{path} is empty. Give a table with a header and a row for each text.")
    headers = {sep: next(csv.reader(lines[:1], delimiter=sep)) for sep in _SEPARATORS}
    sep = max(headers, key=lambda sep: (_names(headers[sep], text_column), len(headers[sep])))
    width = len(headers[sep])
    try:
        rows = _quoted_rows(lines, sep, width, path)
    except InputError:
        if not _has_a_row_per_line(lines, sep, width):
            raise
        rows = []
    # Many programs write tabs, or a single column, and leave the texts' own quotes as they are.
    is_swallowed = width > 1 and len(rows) < sum(line != "\n" for line in lines)
    if not rows or (is_swallowed and _has_a_row_per_line(lines, sep, width)):
        return [line.split(sep, width - 1) for line in lines if width == 1 or line != "\n"]
    return rows


def _has_a_row_per_line(lines: list[str], sep: str, width: int) -> bool:
    if width == 1:
        return not lines[0].startswith('"')
    return sep == "\t" and all(line.count(sep) == width - 1 for line in lines if line != "\n")


def _quoted_rows(lines: list[str], sep: str, width: int, path: Path) -> list[Row]:
    """Read RFC 4180. In a single column, a blank line is an empty text."""
    reader = csv.reader(lines, delimiter=sep if width > 1 else "\x1f", strict=True)
    rows: list[Row] = []
    start = 1
    try:
        for row in reader:
            if row and len(row) != width:
                raise InputError(
                    f"{path}: the row on line {start} has {len(row)} cell(s), and the header {width}. Put "
                    f"quotes around texts that hold {sep!r} or a line break, or save the table as .xlsx."
                )
            if row or width == 1:
                rows.append(row or [""])
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}: the row on line {start} has a quote that is not closed, or not doubled inside a text. "
            "Mend it, or save the table as .xlsx."
        ) from error
    return rows
