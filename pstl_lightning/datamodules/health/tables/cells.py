"""What one cell means: a missing value, a number or a label."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.errors import InputError

Cells = NDArray[Any]

_NOT_KNOWN = ("not available", "not applicable", "not evaluated", "unknown", "discrepancy")
# In lower case. "None" is an answer in a column of labels, so only columns of numbers take it for a gap.
MISSING = frozenset(
    {"", ".", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null"}
    | {"missing", "-999", "-999.0", "-9999", "-9999.0"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
    | {spelling for word in _NOT_KNOWN for spelling in (word, f"[{word}]")}
)
MISSING_NUMBER = MISSING | {"none"}

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?%?", re.IGNORECASE | re.ASCII)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}
_ACCOUNTED = re.compile(r"\((\d+[.,]\d+)\)|(\d+[.,]\d+)-")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def tidy(text: str) -> str:
    """Return ``text`` without the padding and the Unicode variants that look the same to a reader."""
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\0", "").strip()


def label(cell: str) -> str:
    """Return the one spelling of an answer, whatever its letter case, spacing or final period."""
    return " ".join(cell.casefold().split()).rstrip(".")


def number(cell: str) -> float:
    """Return the value of a cell written with a decimal point, or NaN."""
    if not _NUMBER.fullmatch(cell):
        return np.nan
    value = float(cell[:-1]) / 100 if cell.endswith("%") else float(cell)
    return value if abs(value) < 1e30 else np.nan


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def numbers(cells: Iterable[str]) -> NDArray[np.float64]:
    """Return the values of ``cells``, with NaN for each that is no number."""
    return np.array([number(cell) for cell in cells], dtype=np.float64)


def examples(names: Iterable[str]) -> str:
    """Quote the first few names, for a message."""
    return ", ".join(repr(name[:60]) for name in islice(names, 3)) or "none"


def standardise(cells: Cells, missing: Sequence[str], file: str) -> Cells:
    """Return the cells with every missing value empty and every number written with a decimal point."""
    distinct = list(dict.fromkeys(cells.flat))
    gaps = MISSING | {tidy(word).casefold() for word in missing}
    mark = _decimal_mark(distinct, file)
    spelled = {cell: _with_point(cell, mark) for cell in distinct}
    codes = {number(word) for word in gaps if is_number(word)} - {np.nan}
    for cell, text in spelled.items():
        if cell.casefold() in gaps or number(text) in codes:
            spelled[cell] = ""
    return np.array([spelled[cell] for cell in cells.flat], dtype=object).reshape(cells.shape)


def _decimal_mark(cells: list[str], file: str) -> str:
    """Let the numbers that can be read in only one way decide for those, such as 1,234, that cannot."""
    plain = [
        cell
        for cell in cells
        if not _EITHER.fullmatch(cell)
        and (is_number(cell) or any(pattern.fullmatch(cell) for pattern in _GROUPED.values()))
    ]
    commas = sum(cell.count(",") == 1 and cell.rfind(",") > cell.rfind(".") for cell in plain)
    points = sum(cell.count(".") == 1 and cell.rfind(".") > cell.rfind(",") for cell in plain)
    unclear = [cell for cell in cells if "," in cell and _EITHER.fullmatch(cell)]
    if unclear and not commas and not points:
        raise InputError(
            f"{file}: the comma in {examples(unclear)} could mark decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return "," if commas > points else "."


def _with_point(cell: str, mark: str) -> str:
    if negative := _ACCOUNTED.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    if _GROUPED[mark].fullmatch(cell):
        return cell.replace("," if mark == "." else ".", "").replace(",", ".")
    return cell.replace(",", ".") if mark == "," and is_number(cell) else cell
