"""Find a table's separator and header in its first rows, and refuse where two readings are possible."""

import csv
import re
from collections import Counter
from itertools import takewhile, zip_longest
from statistics import mode

from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, examples, is_number, number, tidy
from pstl_lightning.errors import InputError

Row = list[str]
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


def find_header(rows: list[Row], file: str, remedy: str) -> int:
    """Return the place of the row that names the columns, below any titles and export details."""
    rows = [[tidy(cell) for cell in row[:_COLUMNS_SEEN]] for row in rows]
    # Illumina's files have sections, and the table is the last.
    sections = [at for at, row in enumerate(rows) if re.fullmatch(r"\[.*\]", "".join(row))]
    start = sections[-1] + 1 if sections and "".join(rows[sections[0]]) == "[Header]" else 0
    filled = {at: sum(map(bool, row)) for at, row in enumerate(rows) if at >= start and any(row)}
    if max(filled.values(), default=0) < 2:
        raise InputError(f"{file} holds no table. It needs a header, ids and at least one column of values.")
    body = [rows[at] for at, count in filled.items() if count > 1]
    width = mode(map(len, reversed(body)))
    columns = [[cell for cell in column if cell] for column in zip_longest(*body[len(body) // 2 :])]
    used = [at for at, column in enumerate(columns) if len(column) > len(body) / 4]
    numeric = [at for at in used if sum(map(is_number, columns[at])) > len(columns[at]) / 2]
    shapes = {re.sub(r"\d+", "0", cell) for cell in columns[used[0]]} if used else set()

    def aligned(at: int) -> Row:
        row = ["", *rows[at]] if len(rows[at]) == width - 1 else rows[at]
        return row + [""] * (len(columns) - len(row))

    def is_wide(at: int) -> bool:
        if filled[at] == 1:  # The ids' column may have no name, as R and pandas write it.
            return len(used) == 2 and bool(aligned(at)[used[1]] if rows[at][0] == "" else names_numbers(at))
        detail = filled[at] == 2 and [cell.endswith(":") for cell in rows[at] if cell] == [True, False]
        return not detail and sum(bool(aligned(at)[c]) for c in used[1:]) > 0.75 * len(used[1:]) - 0.01

    def names_numbers(at: int) -> bool:
        row = aligned(at)
        words = [row[c] for c in numeric if row[c].casefold() not in MISSING_NUMBER]
        named = len(words) > len(numeric) / 2 and not any(map(is_number, words))
        return named and re.sub(r"\d+", "0", row[used[0]]) not in shapes

    first = next(filter(is_wide, filled), min(filled))
    found = [first, *takewhile(names_numbers, (at for at in filled if at > first and filled[at] > 1))]
    # What a blank row parts from the table, or is narrower than it, is a title.
    found = [at for at in found if all(any(row) for row in rows[at : found[-1]])]
    found = [at for at in found if filled[at] > 1 and len(rows[at]) >= len(rows[found[-1]])] or found
    at, *others = found
    others = [other for other in others if other > at + extra_rows(rows[at:]) and is_wide(other)]
    if others:
        raise InputError(
            f"{file}: row {at + 1} ({examples(filter(None, rows[at]))}) or row {others[-1] + 1} "
            f"({examples(filter(None, rows[others[-1]]))}) could name the columns. Set {remedy}."
        )
    if any(number(cell.replace(",", ".")) % 1 > 0 for cell in rows[at]):
        raise InputError(f"{file}: row {at + 1} has numbers for names. Add a header, or set {remedy}.")
    return at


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
