"""Read one column's numbers and gaps from its own cells, and tell measurements from bookkeeping."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.tables.cells import (
    MISSING,
    ROW_NUMBER,
    counts_rows,
    is_number,
    label,
    number,
    numbers,
    tidy,
)
from pstl_lightning.datamodules.tables.names import bare
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

_NUMBER = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d+)?|(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?) ?%?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([. '\u2019]\d{3})+(,\d+)?|(\d+,?\d*|,\d+)([eE][+-]?\d+)?) ?%?"),
}
_ACCOUNTED = re.compile(r"\((\d+[.,]\d+)\)|(\d+[.,]\d+)-")
CHOICES = re.compile(r"(1?[1-9]|10)(,(1?[1-9]|10))+")
_CODE = re.compile(r"-(1|7+|8+|9+|9+[78])|9+|9+[78]|77+|88+")
_DATE = re.compile(r"(\d{1,4}([-/.])(\d\d?|[a-z]{3})\2\d{1,4}|\d\d? [a-z]{3,9} \d{4})([ t]\d\d?:.*)?", re.I)
_NAME_END = r"(^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))"
ID_NAME = re.compile(
    rf"{_NAME_END}(id|uuid|barcode|accession|mrn)$|^id_ref$|^external\W?(data\W?)?reference$"
    r"|^(sample|subject|patient|participant)[\W_]?(id|name|no)?$",
    re.IGNORECASE,
)
_NUMBER_NAME = re.compile(
    rf"{_NAME_END}(no|nr|num|number|code|record|chart|phone|ssn|nhs|zip|id)\W?$|#|^id\b", re.I
)
# By the column that gives the format away: Qualtrics, Illumina's sample sheets and GEO.
_FORMATS = {
    "responseid": r"(start|end|recorded)date|status|ipaddress|progress|durationinseconds|finished|recipient.*"
    r"|location.*itude|distributionchannel|userlanguage",
    "chipid": r"sample(well|plate)|poolid|sentrix.*|slide|array|basename",
    "geoaccession": r"title|description\d*",
}


def is_dates(cells: Sequence[str]) -> bool:
    return sum(bool(_DATE.fullmatch(cell)) for cell in cells) > sum(map(bool, cells)) / 2


def bookkeeping(names: list[str], cells: NDArray[Any], ids: list[str], id_column: str) -> dict[str, str]:
    """Return the columns that name or date the subjects and measure nothing, each with its reason."""
    own = "|".join(
        fields for telltale, fields in _FORMATS.items() if telltale in map(bare, [*names, id_column])
    )
    found, subjects = {}, {name for name in ids if not is_number(name)}
    for name, column in zip(names, cells.T, strict=True):
        given = [cell.removesuffix(".0") for cell in column if label(cell) not in MISSING]
        if own and re.fullmatch(own, bare(name)):
            found[name] = "export details"
        elif is_dates(given):
            found[name] = "dates"
        elif len(given) > 5 and (subjects & {*given} or _are_ids(name, given)):
            found[name] = "ids"
    return found


def _are_ids(name: str, cells: list[str]) -> bool:
    """A name alone decides nothing: ``odor_id_score`` is a score, and ``Has photo ID`` a question."""
    distinct = len(set(cells)) / len(cells)
    if not all(re.fullmatch(r"\d{1,18}", cell, re.ASCII) for cell in cells):
        coded = all(re.search(r"\d", cell) and not is_number(cell) for cell in cells)
        return bool(ID_NAME.search(name)) and (coded or (distinct > 1 / 3 and not any(map(is_number, cells))))
    if ROW_NUMBER.fullmatch(name) and counts_rows(cells):
        return True
    values = numbers(cells)
    if ID_NAME.search(name):
        return bool(distinct > 1 / 3 or values.min() >= 100)
    serial = values.min() >= 10_000 and (
        values.std() < 0.02 * values.mean() or any(c[0] == "0" for c in cells)
    )
    return distinct > 0.9 and bool(serial or _NUMBER_NAME.search(name))


@dataclass(frozen=True)
class Notation:
    """What is known of how a file writes its numbers and gaps."""

    file: str
    missing: Mapping[str, Sequence[str]]
    """Codes by column, and under ``*`` those of every column."""
    decimal: str | None
    remedy: str
    marks: str
    """The decimal marks that the file surely uses. They raise doubts, but never make a column's numbers."""

    def standardise(self, name: str, cells: Sequence[str]) -> list[str]:
        """Return the cells with every missing value empty and every number written with a decimal point."""
        own = [codes for column, codes in self.missing.items() if bare(column) == bare(name)]
        declared = {tidy(code).casefold() for codes in (self.missing.get("*", ()), *own) for code in codes}
        gaps = MISSING | declared
        signed = {
            cell: _ACCOUNTED.sub(r"-\1\2", cell) if _ACCOUNTED.fullmatch(cell) else cell for cell in cells
        }
        given = {cell: text for cell, text in signed.items() if cell.casefold() not in gaps}
        mark = self._decimal_mark(name, list(given.values()))
        codes = {*numbers(gaps)}
        spelled = {cell: _with_point(text, mark) for cell, text in given.items()}
        found = ["" if number(text := spelled.get(cell, "")) in codes else text for cell in cells]
        if declared and (erased := found.count("") - sum(cell.casefold() in MISSING for cell in cells)):
            log.warning("%s: missing_values empties %d cell(s) of %r.", self.file, erased, name)
        written = [cell for cell in found if not np.isnan(number(cell))]
        if len(written) > sum(map(bool, found)) / 2:
            scales = {cell.endswith("%"): cell for cell in written if number(cell)}
            if len(scales) > 1:
                raise InputError(
                    f"{self.file}: {name!r} has {scales[True]!r} beside {scales[False]!r}. "
                    "Write all of its numbers with % or all without."
                )
            if not own and (odd := ", ".join(_undeclared_codes(numbers(written)))):
                raise InputError(
                    f"{self.file}: {name!r} has {odd} far from its other values, like a code for no answer. "
                    f"If so, set missing_values: {{{name!r}: [{odd}]}}. If it is real, give that column []."
                )
        return found

    def _decimal_mark(self, name: str, cells: list[str]) -> str:
        """Let the column's numbers that read one way decide for those, such as 1,234, that read two."""
        point, comma = ({cell for cell in cells if _NUMBER[mark].fullmatch(cell)} for mark in ".,")
        either = sorted(cell for cell in point & comma if "," in cell or "." in cell)
        if comma - point and all(_could_be_choices(cell, self.marks) for cell in cells if "," in cell):
            if not self.decimal and ("." in self.marks or any(cell.count(",") > 1 for cell in cells)):
                return ""
            if self.decimal is None:
                raise InputError(
                    f"{self.file}: {listed(sorted(comma - point), 3, quoted=True)} in {name!r} could be "
                    f"decimals or lists of choices. For decimals set {self.remedy}, and for lists '.'."
                )
            return "," if self.decimal == "," else ""
        if bool(point - comma) != bool(comma - point):
            return "." if point - comma else ","
        hundreds = any(re.fullmatch(r"\d{3}", cell) for cell in cells)
        in_doubt = any("," in cell for cell in either) or (
            "." not in self.marks and (hundreds or "," in self.marks)
        )
        if either and in_doubt and not self.decimal:
            raise InputError(
                f"{self.file}: the mark in {listed(either, 3, quoted=True)} of {name!r} could part "
                f"decimals or thousands. Give the decimal mark: {self.remedy} or '.'."
            )
        return self.decimal or "."


def decimal_marks(cells: NDArray[Any], sep: str) -> str:
    """Return the marks that some cell uses for decimals. Workbooks and files split at commas use points."""
    distinct = {cell for cell in cells.flat if re.fullmatch(r"-?\d+[.,](\d\d?|\d{4,})|-?0[.,]\d+", cell)}
    return "".join(mark for mark in ".," if any(mark in cell for cell in distinct)) + "." * (sep in ",")


def _could_be_choices(cell: str, marks: str) -> bool:
    items = [int(item) for item in cell.split(",")] if CHOICES.fullmatch(cell) else [0, 0]
    return len(set(items)) == len(items) and ("." in marks or items == sorted(items))


def _with_point(cell: str, mark: str) -> str:
    for own in (mark, ".", ",") if mark else ():
        if _NUMBER[own].fullmatch(cell):
            return re.sub(rf"[^\deE%+{own}-]", "", cell).replace(",", ".")
    return cell


def _undeclared_codes(values: NDArray[np.float64]) -> list[str]:
    """Return the numbers such as -9 and 999 that lie apart from all the others."""
    counts = Counter(value for value in values.tolist() if value % 1 == 0 and _CODE.fullmatch(f"{value:.0f}"))
    # The highest codes may be ordinary values: an age of 88 beside 999, or a 9 on a scale to 10.
    plain = values[~np.isin(values, list(counts))]
    if len(plain) < 5:
        return []
    low, high = plain.min(), plain.max()

    def is_apart(code: float) -> bool:
        if code < 0:
            return bool((low >= 0 and (code < -1 or high > 5)) or code < min(low - (high - low), 2 * low, -1))
        return bool(code >= 1.8 * max(high, -low) and (code > 9 or (counts[code] > 1 and low >= 0)))

    return [f"{code:.0f}" for code in sorted(counts) if is_apart(code)]
