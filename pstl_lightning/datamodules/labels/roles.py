"""Which split a sample is in, from a column or from the name of a folder or a table."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from pstl_lightning.datamodules.labels.table import Column, LabelTable, names_of
from pstl_lightning.datamodules.tables.cells import tidy
from pstl_lightning.datamodules.tables.names import bare
from pstl_lightning.errors import InputError

_WORDS = {
    "train": "train|training|trainval",
    "test": "test|testing|holdout|heldout",
    "val": "val|valid|validation|dev|eval|evaluation",
}
_ROLES = {role: re.compile(f"({words})(set|data|images|imgs)?") for role, words in _WORDS.items()}
_SPLIT_NAME = re.compile(r"(data|dataset|official|train\w*)?(split|partition)(name|type|id)?")
_SET_NAME = re.compile(r"(data|sub)?set|usage|phase|stage")
_MOST_SPELLINGS = 12
_NO_SPLIT = "If it names no splits, set split_column to false."


@lru_cache(1024)
def role_of(name: str) -> str | None:
    """Return ``train``, ``test`` or ``val`` for a name such as ``seg_train``, ``TestSet`` or ``val2017``."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    roles = {plain_role(word) for word in words}
    return next((role for role in _ROLES if role in roles), None)


def plain_role(name: str) -> str | None:
    """Return the role of a name that says nothing else: ``Test set``, but not ``test tube``."""
    word = bare(name)
    return next((role for role, words in _ROLES.items() if words.fullmatch(word)), None)


def tested_role(roles: Collection[str]) -> str | None:
    """Return which of the roles that occur is tested on: ``val`` if there is no ``test``."""
    return next((role for role in ("test", "val") if role in roles and len(roles) > 1), None)


def names_splits(column: Column) -> bool:
    """Tell a column of splits by its name, or by its cells. An odd cell does not hide it."""
    if _SPLIT_NAME.fullmatch(bare(column.name)) and len(column.values) > 1:
        return True
    if {"train", "test"} <= (plain := set(map(plain_role, column.values))) or {"train", "val"} <= plain:
        return True
    if len({value.casefold() for value in column.values}) > _MOST_SPELLINGS:
        return False
    spellings = {value for value in column.values if _role_in(value)}
    if spellings and _SET_NAME.fullmatch(bare(column.name)):
        return True
    marked = sum(cell in spellings for cell in column.cells)
    mostly = marked > sum(map(bool, column.cells)) / 2 and marked > len(spellings)
    if {value.casefold() for value in spellings} == {"valid"}:  # As against invalid.
        return False
    return mostly and (plain != {None} or "train" in map(_role_in, spellings))


def find_split_column(table: LabelTable, free: Sequence[Column]) -> Column | None:
    """Return the one of the ``free`` columns that names splits, if any does."""
    if fitting := [column for column in free if names_splits(column)]:
        return table.choose(fitting, _SPLIT_NAME, "split_column", "the splits")
    # "is_valid" may mark the validation set, or the sound samples.
    if flags := [it for it in free if _flagged_role(it) and len(set(it.flags or ())) > 1]:
        raise InputError(
            f"{table.file}: the column {names_of(flags)} may mark a split. If so, give it as split_column. "
            f"{_NO_SPLIT}"
        )
    return None


def read_roles(
    table: LabelTable, column: Column, samples: Column, needed: Sequence[bool]
) -> list[str | None]:
    """Return each row's role. A row that is ``needed`` must have one."""
    roles: list[str | None]
    if (marked := _flagged_role(column)) and column.flags:
        other = "test" if marked == "train" else "train"
        roles = [
            (marked if flag else other) if it else None
            for it, flag in zip(column.cells, column.flags, strict=True)
        ]
    else:
        meanings = {value: _role_in(value) for value in column.values}
        roles = [meanings.get(cell) for cell in column.cells]
    for row, role in enumerate(roles):
        if role is None and needed[row]:
            raise InputError(
                f"{table.file}: the column {column.name!r} has {column.cells[row][:40]!r} for "
                f"{samples.cells[row][:80]!r}. Write train, val or test there. {_NO_SPLIT}"
            )
    return roles


def _role_in(cell: str) -> str | None:
    """Return a cell's role. ``train/test`` has none, and neither has ``not train``."""
    cell = tidy(cell)
    if role := plain_role(cell):
        return role
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", cell)]
    roles = set(map(plain_role, words)) - {None}
    unclear = {"train", "test"} <= roles or {"no", "non", "not"} & set(words)
    return None if unclear else role_of(cell)


def _flagged_role(column: Column) -> str | None:
    """Return the role that a column such as ``is_test`` is named for."""
    return plain_role(bare(column.name).removeprefix("is"))
