"""Read each row's class, split and ids, and say which column was taken for what."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pstl_lightning.datamodules.labels.classes import from_one_hot, read_classes
from pstl_lightning.datamodules.labels.groups import Id, read_ids
from pstl_lightning.datamodules.labels.label_columns import (
    LabelColumns,
    find_columns,
    given_columns,
    matching_columns,
)
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.roles import find_split_column, read_roles
from pstl_lightning.datamodules.labels.table import Column, LabelTable
from pstl_lightning.datamodules.tables.names import person_word
from pstl_lightning.errors import listed

log = logging.getLogger(__name__)


class Row(NamedTuple):
    """What a table says about one sample. An empty ``label`` is none."""

    label: str
    role: str | None
    ids: tuple[Id, ...]


@dataclass(frozen=True)
class Labelling:
    """A table's rows, and the columns that their classes came from."""

    table: LabelTable
    labels: LabelColumns
    rows: list[Row]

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
    labels = _labels(table, chosen, samples, options)

    free = [column for column in free if column not in chosen.columns]
    if options.split_column is None:
        splits = find_split_column(table, free)
    needed = [bool(label) or not with_classes for label in labels]
    roles = read_roles(table, splits, samples, needed) if splits else [None] * len(labels)

    people = [column for column in free if options.group is not False and person_word(column.name)]
    ids = read_ids([group, *people] if group else people, group)

    taken = {"samples": [samples], "classes": chosen.columns, "splits": [splits] if splits else []}
    uses = [f"{what} in {_quoted(columns)}" for what, columns in taken.items() if columns]
    log.info(f"{table.file}: reading {'; '.join(uses)}.")
    rows = [Row(label, role, tuple(own)) for label, role, *own in zip(labels, roles, *ids, strict=True)]
    return Labelling(table, chosen, rows)


def _given_splits(table: LabelTable, options: LabelOptions, required: bool) -> Column | None:
    if not options.split_column:
        return None
    return table.named(options.split_column, "split_column") if required else table.find(options.split_column)


def _label_columns(
    table: LabelTable, free: Sequence[Column], options: LabelOptions, like: Labelling | None
) -> LabelColumns:
    if like is not None:
        return matching_columns(table, free, like.table, like.labels)
    if options.label_column:
        return given_columns(table, free, options.label_column)
    return find_columns(table, free)


def _labels(table: LabelTable, chosen: LabelColumns, samples: Column, options: LabelOptions) -> list[str]:
    if not chosen.columns:
        return [""] * len(samples.cells)
    if chosen.one_hot:
        return from_one_hot(table, chosen.columns, samples)
    return read_classes(table, chosen.columns[0], options.missing_labels)


def _quoted(columns: Sequence[Column]) -> str:
    return listed((column.name for column in columns), quoted=True)
