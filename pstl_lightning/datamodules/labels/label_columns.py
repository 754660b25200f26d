"""Choose the column of classes, or a column of 0 and 1 for each class."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from pstl_lightning.datamodules.labels.classes import class_key, is_one_hot, tidy_label
from pstl_lightning.datamodules.labels.groups import holds_people
from pstl_lightning.datamodules.labels.roles import names_splits, role_of
from pstl_lightning.datamodules.labels.table import Column, LabelTable, names_of, with_name
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

LABEL_NAME = re.compile(r"(labels?|class(es)?|category|target|diagnosis|dx|y)(name|id)?|choice")
_NUMBER_NAME = re.compile(rf"{LABEL_NAME.pattern}|score|rating")


class LabelColumns(NamedTuple):
    """Where a table has its classes. There are no columns if it has none."""

    columns: list[Column]
    one_hot: bool = False
    """Whether each column has 0 and 1 for one class or label."""


def given_columns(table: LabelTable, free: Sequence[Column], names: str | Sequence[str]) -> LabelColumns:
    """Return the columns that ``label_column`` names."""
    columns = _named(table, names)
    flags = [column for column in free if column.flags]
    if len(columns) == 1 and columns[0] in flags and len(flags) > 2 and is_one_hot(flags):
        log.warning(
            f"{table.file}: the classes are {columns[0].name} and all the rest. To learn "
            f"{names_of(flags)} apart, give them all as label_column, in a list."
        )
    return LabelColumns(columns, one_hot=len(columns) > 1)


def number_columns(
    table: LabelTable, free: Sequence[Column], names: str | Sequence[str] | None
) -> LabelColumns:
    """Return the columns that a regressor predicts: those named, a known one, or the only one."""
    if not names:
        return LabelColumns([table.choose(candidates(free), _NUMBER_NAME, "label_column", "the numbers")])
    return LabelColumns(_named(table, names))


def _named(table: LabelTable, names: str | Sequence[str]) -> list[Column]:
    names = [names] if isinstance(names, str) else names
    return list(dict.fromkeys(table.named(name, "label_column") for name in names))


def unexplained(free: Sequence[Column]) -> list[Column]:
    """Return the columns that hold something other than splits, people or the rows' numbers."""
    named = (column for column in free if column.name and column.values)
    return [it for it in named if not (it.counts_rows or names_splits(it) or holds_people(it))]


def candidates(free: Sequence[Column]) -> list[Column]:
    """Return the columns that could hold classes. If no other is left, they may be people, or trains."""
    if likely := unexplained(free):
        return likely
    others = [column for column in free if not all(map(role_of, column.values))]
    return [it for it in others if it.name] or [it for it in others if not it.counts_rows] or others


def known_columns(free: Sequence[Column]) -> list[LabelColumns]:
    """Return what says that it holds classes: columns with a known name, or else one-hot columns."""
    named = [column for column in free if column.annotated] or with_name(LABEL_NAME, free)
    others = candidates(free)
    # One of three classes or more may be called Y, or target.
    if is_one_hot(others) and (not named or (len(others) > 2 and set(named) <= set(others))):
        return [LabelColumns(others, one_hot=True)]
    return [LabelColumns([column]) for column in named]


def find_columns(table: LabelTable, free: Sequence[Column]) -> LabelColumns:
    """Return the columns that are known to hold classes, or else the only ones that could."""
    known = known_columns(free)
    if len(known) == 1:
        return known[0]
    fitting = [it.columns[0] for it in known] or candidates(free)
    flags = [column for column in fitting if column.flags]
    if not known and len(fitting) > 1 and all(len(it.odd_flags) <= len(it.cells) / 10 for it in fitting):
        return LabelColumns(fitting, one_hot=True)  # Reading them names the row that has no single class.
    if not known and is_one_hot(flags):
        raise InputError(
            f"{table.file}: cannot tell which columns hold the classes ({names_of(fitting)}). Give one as "
            f"label_column, or the list [{names_of(flags)}]."
        )
    return LabelColumns([table.choose(fitting, LABEL_NAME, "label_column", "the classes")])


def matching_columns(
    table: LabelTable, free: Sequence[Column], training: LabelTable, chosen: LabelColumns
) -> LabelColumns:
    """Return a further table's columns for those ``chosen`` in ``training``. A contest's may have none."""
    same = [found for column in chosen.columns if (found := table.find(column.name)) and found in free]
    new = [column for column in free if not (column.name and training.find(column.name))]
    if same and chosen.one_hot:
        more = [column for column in new if column.flags]
        return LabelColumns(same + more if is_one_hot(same + more) else same, one_hot=True)
    if same:
        return LabelColumns(same)
    if known_columns(new):
        return find_columns(table, new)
    cells = [it.name for it in chosen.columns] if chosen.one_hot else chosen.columns[0].values
    classes = {class_key(tidy_label(cell)) for cell in cells}
    others = unexplained(new)
    fitting = [it for it in others if {class_key(tidy_label(cell)) for cell in it.values} <= classes]
    if len(fitting) == len(others) == 1:
        return LabelColumns(fitting)
    if unclear := [column for column in others if column.repeats or column in fitting]:
        raise InputError(
            f"{table.file} lacks {names_of(chosen.columns)}, which holds the classes in {training.file}, "
            f"but has {names_of(unclear)}. Give the classes' column one name in both, or remove what is "
            "no label."
        )
    return LabelColumns([])
