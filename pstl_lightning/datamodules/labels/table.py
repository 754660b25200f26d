"""A table's columns, and the one rule by which a column is chosen."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pstl_lightning.datamodules.tables.cells import counts_rows, number, tidy
from pstl_lightning.datamodules.tables.names import bare, loose, without_point
from pstl_lightning.errors import InputError, listed

_FLAGS: dict[str | float, bool] = {1: True, "true": True, "yes": True, 0: False, "false": False, "no": False}


@dataclass(frozen=True, eq=False)
class Column:
    """A name, which may be empty, and a cell of text for each row."""

    name: str
    cells: list[str]
    annotated: bool = False
    """Whether a labelling tool says that its annotators filled it in."""

    @cached_property
    def values(self) -> frozenset[str]:
        """The different cells that are not blank."""
        return frozenset(self.cells) - {""}

    @cached_property
    def flags(self) -> list[bool] | None:
        """The cells as yes and no, if that is all they say. A blank is no."""
        if not self.values or any(_flag(cell) is None for cell in self.values):
            return None
        meanings = {cell: _flag(cell) for cell in self.values}
        return [bool(meanings.get(cell)) for cell in self.cells]

    @cached_property
    def odd_flags(self) -> list[int]:
        """The rows that say something other than yes or no."""
        odd = {cell for cell in self.values if _flag(cell) is None}
        return [row for row, cell in enumerate(self.cells) if cell in odd]

    @property
    def repeats(self) -> bool:
        """Tell whether the cells sort the rows into a few kinds, as classes do."""
        return 1 < len(self.values) <= len(self.cells) / 2

    @property
    def counts_rows(self) -> bool:
        return counts_rows(self.cells)


@dataclass(frozen=True)
class LabelTable:
    """The columns of a file, which ``file`` names in messages."""

    file: str
    columns: list[Column]
    exported: bool = False
    """Whether a labelling tool wrote it."""
    bookkeeping: frozenset[str] = frozenset()
    """The names of that tool's own columns, which are read only if an option names them."""

    def besides(self, *taken: Column | None) -> list[Column]:
        """Return the columns that are still free to be chosen."""
        return [it for it in self.columns if it not in taken and it.name not in self.bookkeeping]

    def find(self, name: str) -> Column | None:
        """Return the column of this spelling, or else of this name in any letter case and punctuation."""
        name = tidy(name)
        exact = [it for it in self.columns if it.name == name]
        found = exact or [it for it in self.columns if loose(it.name) == loose(name)]
        if len(found) > 1:
            raise InputError(f"{self.file} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0] if found else None

    def named(self, name: str, option: str) -> Column:
        """Return the column that ``option`` names."""
        if (column := self.find(name)) is None:
            raise InputError(
                f"{option}: {self.file} has no column {name!r}. Choose from {names_of(self.columns)}."
            )
        return column

    def choose(self, fitting: Sequence[Column], known: re.Pattern[str], option: str, holds: str) -> Column:
        """Return the one of the ``fitting`` columns that has a ``known`` name, or else the only one."""
        candidates = with_name(known, fitting) or fitting
        if not candidates:
            raise InputError(
                f"{self.file} has no column for {holds}, only {names_of(self.columns)}. "
                f"Add one, or give it as {option}."
            )
        if len(candidates) > 1:
            raise InputError(
                f"{self.file}: cannot tell which column holds {holds} ({names_of(candidates)}). "
                f"Give one as {option}."
            )
        return candidates[0]


def _flag(cell: str) -> bool | None:
    text = tidy(cell).casefold()
    return _FLAGS.get(text, _FLAGS.get(number(without_point(text))))


def with_name(known: re.Pattern[str], columns: Iterable[Column]) -> list[Column]:
    """Return the columns whose names fit ``known``, in lower case and without punctuation."""
    return [column for column in columns if known.fullmatch(bare(column.name))]


def names_of(columns: Iterable[Column]) -> str:
    return listed(column.name or "one without a name" for column in columns)
