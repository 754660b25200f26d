"""What one cell means: a missing value, a number or a label."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_NOT_KNOWN = ("not available", "not applicable", "not evaluated", "unknown", "discrepancy")
# In lower case. "None" is an answer in a column of labels, so only columns of numbers take it for a gap.
MISSING = frozenset(
    {"", ".", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "nat", "null"}
    | {"missing", "-999", "-9999", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
    | {spelling for word in _NOT_KNOWN for spelling in (word, f"[{word}]")}
)
MISSING_NUMBER = MISSING | {"none"}
ROW_NUMBER = re.compile(
    r"unnamed: \d+|x|\.*\d*|#|n|no\.?|nr\.?|number|index|row.*|order|seq\w*", re.IGNORECASE
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?%?", re.IGNORECASE | re.ASCII)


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


def counts_rows(cells: Sequence[str]) -> bool:
    """Tell whether the cells are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(all(cell == str(at) for at, cell in enumerate(cells, first)) for first in (0, 1))
