"""Read each row's label, split and ids, and say which column was taken for what."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pstl_lightning.datamodules.labels.classes import class_key, from_one_hot, marks_one_each, read_classes
from pstl_lightning.datamodules.labels.groups import Id, read_ids
from pstl_lightning.datamodules.labels.label_columns import (
    LabelColumns,
    find_columns,
    given_columns,
    matching_columns,
    number_columns,
)
from pstl_lightning.datamodules.labels.numbers import read_numbers
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.roles import find_split_column, read_roles
from pstl_lightning.datamodules.labels.several import Names, from_flags, split_cells
from pstl_lightning.datamodules.labels.table import Column, LabelTable
from pstl_lightning.datamodules.tables.names import person_word
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """What a table says about one sample. ``label`` is empty if it is not labelled."""

    label: str
    role: str | None
    ids: tuple[Id, ...]
    values: tuple[tuple[str, float], ...] | None = None
    """Unless ``label`` is a class: the sample's labels, each with 1, or its numbers by name."""

    @property
    def named(self) -> dict[str, float]:
        """The values by name, of which a class is the only one."""
        if self.values is None:
            return {self.label: 1.0} if self.label else {}
        return dict(self.values)

    @property
    def class_name(self) -> str:
        """The label if it is a class, and else empty."""
        return self.label if self.values is None else ""


_Label = tuple[str, tuple[tuple[str, float], ...] | None]
"""A row's ``label`` and ``values``."""


@dataclass(frozen=True)
class Labelling:
    """A table's rows, and the columns that their classes came from."""

    table: LabelTable
    labels: LabelColumns
    rows: list[Row]
    holds_numbers: bool = False

    @property
    def target_names(self) -> list[str]:
        return [column.name or "label" for column in self.labels.columns]

    @property
    def origin(self) -> str:
        """The classes' columns, as messages name them."""
        return f"{self.table.file}: the column {_quoted(self.labels.columns)}"


def read_rows(
    table: LabelTable,
    samples: Column,
    options: LabelOptions,
    like: Labelling | None = None,
    with_classes: bool = True,
) -> Labelling:
    """Read the rows of a table that has its ``samples``, or their names, in this column.

    A further table, such as a test set's, is read ``like`` the first. Where the classes are known from
    elsewhere, ``with_classes=False`` reads the splits and ids alone.

    Example::

        table = read_label_table(Path("reviews.csv"), Layout())
        rows = read_rows(table, table.named("text", "text_column"), LabelOptions(group="author")).rows
    """
    group = table.find(options.group) if options.group else None
    splits = _given_splits(table, options, required=like is None and with_classes)
    free = table.besides(samples, group, splits)
    chosen = _label_columns(table, free, options, like) if with_classes else LabelColumns([])
    labels = _labels(table, chosen, samples, options, like)

    free = [column for column in free if column not in chosen.columns]
    if options.split_column is None:
        splits = find_split_column(table, free)
    needed = [bool(label) or not with_classes for label, _ in labels]
    roles = read_roles(table, splits, samples, needed) if splits else [None] * len(labels)

    people = [column for column in free if options.group is not False and person_word(column.name)]
    ids = read_ids([group, *people] if group else people, group)

    taken = {
        "samples": [samples],
        "numbers" if options.numbers else "classes": chosen.columns,
        "splits": [splits] if splits else [],
    }
    uses = [f"{what} in {_quoted(columns)}" for what, columns in taken.items() if columns]
    log.info(f"{table.file}: reading {'; '.join(uses)}.")
    rows = [
        Row(label, role, tuple(own), values)
        for (label, values), role, *own in zip(labels, roles, *ids, strict=True)
    ]
    return Labelling(table, chosen, rows, options.numbers)


def _given_splits(table: LabelTable, options: LabelOptions, required: bool) -> Column | None:
    if not options.split_column:
        return None
    return table.named(options.split_column, "split_column") if required else table.find(options.split_column)


def _label_columns(
    table: LabelTable, free: Sequence[Column], options: LabelOptions, like: Labelling | None
) -> LabelColumns:
    if like is not None:
        return matching_columns(table, free, like.table, like.labels)
    if options.numbers:
        return number_columns(table, free, options.label_column)
    if options.label_column:
        return given_columns(table, free, options.label_column)
    return find_columns(table, free)


def _labels(
    table: LabelTable, chosen: LabelColumns, samples: Column, options: LabelOptions, like: Labelling | None
) -> list[_Label]:
    columns = chosen.columns
    if not columns:
        return [("", None)] * len(samples.cells)
    if options.numbers:
        return _numbers(table, columns, options, like)
    if not chosen.one_hot and options.label_separator:
        return list(map(_several, split_cells(table, columns[0], options)))
    if not chosen.one_hot:
        return [(name, None) for name in read_classes(table, columns[0], options.missing_labels)]
    follows_several = like is not None and any(row.values is not None for row in like.rows)
    if follows_several or (options.lists_columns and not marks_one_each(columns)):
        _require_every_label(table, like)
        return list(map(_several, from_flags(table, columns, samples, options)))
    return [(name, None) for name in from_one_hot(table, columns, samples)]


def _several(names: Names) -> _Label:
    if names is None:
        return "", None
    return ";".join(sorted(names, key=class_key)) or "(none)", tuple((name, 1.0) for name in names)


def _require_every_label(table: LabelTable, like: Labelling | None) -> None:
    """A label without a column would count as absent, though nobody looked."""
    if like is not None and (lacking := [it for it in like.labels.columns if not table.find(it.name)]):
        raise InputError(
            f"{table.file} lacks {_quoted(lacking)}, which {like.table.file} has as labels. Add them, or "
            "leave them out of label_column."
        )


def _numbers(
    table: LabelTable, columns: Sequence[Column], options: LabelOptions, like: Labelling | None
) -> list[_Label]:
    """The numbers of a further table go by the names that they have in the first."""
    names = [column.name or "label" for column in columns]
    if like is not None and len(like.target_names) == 1:
        names = like.target_names
    elif like is not None:
        names = [like.table.named(name, "label_column").name for name in names]
    labels: list[_Label] = []
    for row in zip(*(read_numbers(table, column, options.missing_labels) for column in columns), strict=True):
        known = tuple((name, value) for name, value in zip(names, row, strict=True) if not math.isnan(value))
        labels.append((", ".join(f"{value:.12g}" for _, value in known), known))
    return labels


def _quoted(columns: Sequence[Column]) -> str:
    return listed((column.name for column in columns), quoted=True)
