"""Several labels a sample: in one cell, or as columns of 0 and 1."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress

from pstl_lightning.datamodules.labels.classes import (
    class_key,
    read_classes,
    require_flags,
    says_unlabelled,
    tidy_label,
)
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.table import Column, LabelTable

log = logging.getLogger(__name__)

Names = list[str] | None
"""A row's labels, which may be none of them. None means that the row is not labelled."""
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


def split_cells(table: LabelTable, column: Column, options: LabelOptions) -> list[Names]:
    """Return the labels between the separators in each cell, or those of a list."""
    assert options.label_separator
    cells = read_classes(table, column, options.missing_labels)
    parts = {cell: _parts(cell, options.label_separator) for cell in set(cells) - {""}}
    blank = _meaning_of_blanks(table, [column], options)
    return [parts.get(cell) if written else blank for cell, written in zip(cells, column.cells, strict=True)]


def from_flags(
    table: LabelTable, columns: Sequence[Column], samples: Column, options: LabelOptions
) -> list[Names]:
    """Return the names of the columns that mark each row."""
    require_flags(table, columns, samples)
    # Where 0 is written out, a row of blanks has not been looked at.
    writes_no = any(
        cell and not flag for it in columns for cell, flag in zip(it.cells, it.flags or (), strict=False)
    )
    blank = None if writes_no else _meaning_of_blanks(table, columns, options)
    names = {column: tidy_label(column.name) for column in columns if column.flags}

    def labels(row: int) -> Names:
        if not any(column.cells[row] for column in columns):
            return blank
        marked = [name for column, name in names.items() if column.flags and column.flags[row]]
        return None if any(map(says_unlabelled, marked)) else marked

    return list(map(labels, range(len(samples.cells))))


def _meaning_of_blanks(table: LabelTable, columns: Sequence[Column], options: LabelOptions) -> Names:
    """A blank row has none of the labels, unless the user or a labelling tool means that it is not done."""
    if "" in (options.missing_labels or ()) or table.exported or not any(it.values for it in columns):
        return None
    if count := sum(not any(cells) for cells in zip(*(it.cells for it in columns), strict=True)):
        log.info(
            f"{table.file}: {count:,} blank row(s) count as having none of the labels. If they are not "
            "labelled yet, set missing_labels to ['']."
        )
    return []


def _parts(cell: str, separator: str) -> list[str]:
    parts = _listed_in(cell) if cell[0] + cell[-1] in ("[]", "{}") else None
    labels = map(tidy_label, cell.split(separator) if parts is None else parts)
    return list({class_key(label): label for label in labels if label}.values())


def _listed_in(cell: str) -> list[str] | None:
    """Return the items of a list as JSON, Label Studio, Python or NumPy write it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(cell)
        items = value.get("choices") if isinstance(value, dict) else value
        return [str(item) for item in items] if isinstance(items, list) else None
    if re.fullmatch(r"\[[\d ]+\]", cell):
        return cell[1:-1].split()
    return [item for _, item in _QUOTED.findall(cell)] or None
