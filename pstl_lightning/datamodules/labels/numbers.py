"""From cells to the numbers that a regressor predicts."""

import math
import re
from collections.abc import Sequence

from pstl_lightning.datamodules.labels.table import Column, LabelTable
from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, number, tidy
from pstl_lightning.errors import InputError

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_numbers(table: LabelTable, column: Column, missing: Sequence[str] | None) -> list[float]:
    """Return each row's number, or NaN if it has none. ``missing`` replaces the usual words for none."""
    gaps = MISSING_NUMBER if missing is None else {tidy(word).casefold() for word in missing}
    written = {cell: text for cell in column.values if (text := tidy(cell)).casefold() not in gaps}
    values = {cell: number(text.replace(",", ".").replace(" %", "%")) for cell, text in written.items()}
    where = f"{table.file}: the column {column.name!r}"
    if odd := next((cell for cell in column.cells if math.isnan(values.get(cell, 0))), None):
        raise InputError(
            f"{where} has {odd[:40]!r}, and a regressor needs numbers. Correct it, or list it in "
            "missing_labels. To learn classes, give a classifier as the model."
        )
    commas = sorted(text for text in written.values() if "," in text)
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f"{where} has {commas[0]!r}, whose comma may mark decimals or thousands. Write the numbers with "
            "a decimal point and no commas."
        )
    return [values.get(cell, math.nan) for cell in column.cells]
