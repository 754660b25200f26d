"""From a file to its header and rows of text, whatever the format and the separator."""

import csv
import gzip
import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TextIO
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pstl_lightning.datamodules.health.tables.cells import is_number, tidy
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Row = list[str]
_BLOCK_CHARACTERS = 1 << 22
_HEAD_ROWS = 200


@dataclass
class Sheet:
    """A table that is being read. Its rows can be taken once."""

    file: str
    header: Row
    head: list[Row]
    """The first rows below the header, from which the kind of table is told."""
    blocks: Iterator[pa.ListArray]
    """All rows below the header, each as long as the header, a few megabytes at a time."""
    samples: list[Row] = field(default_factory=list)
    """The ``!Sample_`` lines of a GEO series matrix."""


@contextmanager
def open_sheet(path: Path, file: str) -> Iterator[Sheet]:
    """Open a text, gzip, Excel or Parquet table; ``file`` names it in messages."""
    suffix = path.suffix.lower()
    if suffix in {".xls", ".ods", ".rds", ".rda", ".rdata", ".sav", ".dta", ".idat", ".pkl", ".zip"}:
        raise InputError(f"{file}: {suffix} files are not read. Save the table as CSV, .xlsx or Parquet.")
    try:
        if suffix in {".xlsx", ".xlsm"}:
            yield _excel(path, file)
        elif suffix in {".parquet", ".pq"}:
            yield _parquet(path, file)
        else:
            with (gzip.open if suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as text:
                yield _text(text, file)
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8', .xlsx or Parquet.") from error
    except (OSError, EOFError, zlib.error, BadZipFile, csv.Error, pa.ArrowException) as error:
        raise InputError(f"{file} cannot be read ({error}). Save or download it again.") from error


def _text(text: TextIO, file: str) -> Sheet:
    lines = text.readlines(_BLOCK_CHARACTERS)
    while sum(not line.startswith("!") for line in lines) < 8 and (line := text.readline()):
        lines.append(line)
    samples = list(csv.reader((line for line in lines if line.startswith("!Sample_")), delimiter="\t"))
    if samples:
        lines = [line for line in lines if not line.startswith("!")]
    lines = lines[1:] if lines and lines[0].strip('"').lower().startswith("sep=") else lines
    separator = _separator([line for line in lines[:_HEAD_ROWS] if line.strip()])
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    ends, head = [], []
    for row in rows:
        head.append(row)
        ends.append(rows.line_num)
        if len(head) == _HEAD_ROWS:
            break
    at, header = _header(head, file)
    rest = chain([lines[ends[at] :]], iter(lambda: text.readlines(_BLOCK_CHARACTERS), []))
    blocks = (_split(block, separator, len(header), file) for block in rest)
    return Sheet(file, header, _fitted(head[at + 1 :], len(header), file), blocks, samples)


def _separator(lines: list[str]) -> str:
    """Return the first separator that splits most lines alike. The comma is late: it may mark decimals."""
    lines = [re.sub(" +", " ", re.sub('"[^"]*"', "", line)) for line in lines]
    for share in (0.8, 0.5, 0.0):
        for separator in "\t;,| ":
            widths = Counter(line.count(separator) for line in lines)
            rows = max((count for width, count in widths.items() if width), default=0)
            if rows > share * len(lines):
                return separator
    return ","


def _header(rows: list[Row], file: str) -> tuple[int, Row]:
    """Find the header below any titles, and give R's header the name that it leaves out."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    most = max(filled, default=0)
    if most < 2:
        raise InputError(f"{file} holds no table. It needs a header, ids and at least one column of values.")
    for at, row in enumerate(rows):
        below = [other for other, count in zip(rows[at + 1 :], filled[at + 1 :], strict=True) if count > 1]
        header = [tidy(cell) for cell in row]
        if below and filled[at] and all(len(other) == len(row) + 1 for other in below[:5]):
            if not any(other[-1].strip() for other in below):
                return at, header
            # A title is one cell short too, but what follows it is a row of names above rows of numbers.
            if any(map(is_number, below[0])) or not any(map(is_number, below[-1])):
                return at, ["", *header]
        elif filled[at] > 0.75 * most or (filled[at] and not header[0] and all(header[1:most])):
            return at, header
    raise InputError(f"{file} has no header. Put the column names in its first row.")


def _fitted(rows: Iterable[Row], width: int, file: str) -> list[Row]:
    """Drop empty rows and one-cell notes, and refuse a row whose cells may have shifted."""
    kept = []
    for row in rows:
        if len(row) != width:
            if sum(bool(cell.strip()) for cell in row) < 2:
                continue
            if len(row) < width or any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"{file}: the row that starts {row[0][:60]!r} has {len(row)} cells and the header "
                    f"{width}. Mend the row, quote cells that hold the separator, or fetch a cut file again."
                )
        if any(cell.strip() for cell in row):
            kept.append(row[:width])
    return kept


def _as_block(rows: list[Row]) -> pa.ListArray:
    return pa.array(rows, pa.list_(pa.string()))


def _split(lines: list[str], separator: str, width: int, file: str) -> pa.ListArray:
    """Split in Arrow, which is several times faster than ``csv``, where quoting cannot matter."""
    # R and GEO quote the first cell of each row and nothing else.
    plain = [line.replace('"', "", 2) if line.startswith('"') else line for line in lines]
    if not any('"' in line for line in plain):
        rows = pc.split_pattern(pc.utf8_rtrim(pa.array(plain, pa.string()), "\n"), separator)
        if pc.all(pc.equal(pc.list_value_length(rows), width)).as_py():
            return rows
    return _as_block(_fitted(csv.reader(lines, delimiter=separator, skipinitialspace=True), width, file))


def _excel(path: Path, file: str) -> Sheet:
    from openpyxl import load_workbook

    with path.open("rb") as stream:
        try:
            book = load_workbook(stream, read_only=True, data_only=True)
        except KeyError as error:
            raise BadZipFile("it is no Excel workbook") from error
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
            sheets[sheet.title] = [
                ["" if cell is None else str(cell) for cell in row] for row in sheet.values
            ]
    name = max(sheets, key=lambda title: sum(bool(cell) for row in sheets[title] for cell in row))
    if sum(map(bool, sheets.values())) > 1:
        log.warning("%s has several sheets; reading the largest, %r.", file, name)
    width = max(map(len, sheets[name]), default=0)
    rows = [row + [""] * (width - len(row)) for row in sheets[name]]
    at, header = _header(rows[:_HEAD_ROWS], file)
    body = _fitted(rows[at + 1 :], width, file)
    return Sheet(file, header, body[:_HEAD_ROWS], iter([_as_block(body)]))


def _parquet(path: Path, file: str) -> Sheet:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read()
    # pandas stores the index last, under a made-up name if it has none.
    index = [
        name for name in (table.schema.pandas_metadata or {}).get("index_columns", []) if type(name) is str
    ]
    names = table.column_names
    order = sorted(range(len(names)), key=lambda column: names[column] not in index)
    header = ["" if names[column].startswith("__index_level_") else tidy(names[column]) for column in order]

    def blocks() -> Iterator[pa.ListArray]:
        for batch in table.select(order).to_batches(max_chunksize=1 + 10_000_000 // len(header)):
            cells = pa.concat_arrays([column.cast(pa.string()) for column in batch.columns]).fill_null("")
            by_row = np.arange(len(cells)).reshape(len(header), -1).T.ravel()
            yield pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, len(header)), cells.take(by_row))

    rest = blocks()
    first = next(rest, _as_block([]))
    return Sheet(
        file, header, first[: min(_HEAD_ROWS, 8 + 500_000 // len(header))].to_pylist(), chain([first], rest)
    )
