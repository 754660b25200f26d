"""What the tables that lie beside the images say about them."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pstl_lightning.datamodules.images.file_column import NamesNoImage, with_file_column
from pstl_lightning.datamodules.images.image_index import ImageIndex
from pstl_lightning.datamodules.images.listing import entries, files_under, is_image
from pstl_lightning.datamodules.labels import (
    Column,
    Labelling,
    LabelOptions,
    LabelTable,
    Row,
    read_label_table,
    read_rows,
    require_fitting,
)
from pstl_lightning.datamodules.labels.classes import class_key
from pstl_lightning.datamodules.labels.exports import RECORD_SUFFIXES
from pstl_lightning.datamodules.labels.label_columns import known_columns
from pstl_lightning.datamodules.labels.roles import role_of
from pstl_lightning.datamodules.tables import Layout
from pstl_lightning.datamodules.tables.header import NoTable
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".csv.gz", *RECORD_SUFFIXES)
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""Hugging Face's tables, each of which describes the folder that it lies in."""
_SIDECAR_SUFFIXES = (".txt", ".json", ".xml")
_MOST_NOTED = 3
_ROLES = (None, "train", "val", "test")
"""An image that is listed in two roles takes the later, so that no test image trains."""


def find_tables(root: Path) -> list[Path]:
    """Return the tables in ``root`` and in its split folders, and Hugging Face's at any depth."""
    found = []
    for folder in (root, *(folder for folder in entries(root)[0] if role_of(folder.name))):
        files = entries(folder)[1]
        pictures = {path.stem for path in files if is_image(path)}
        tables = (path for path in files if path.name.lower().endswith(TABLE_SUFFIXES))
        found += [it for it in tables if not (it.suffix.lower() in _SIDECAR_SUFFIXES and it.stem in pictures)]
    found += [path for path in files_under(root) if path.name in METADATA]
    # A contest's sample submission has no labels.
    return [it for it in dict.fromkeys(found) if not re.search("(?i)submission|readme|licen[cs]e", it.name)]


def named_for_labels(path: Path) -> bool:
    """Tell whether a table's name says that it holds labels or a split, as ``train.csv`` does."""
    return bool(role_of(path.name) or re.search("(?i)label|class|annotation|truth|split", path.name))


class ImageTable(NamedTuple):
    """A table that lists images in its column ``files``, for the split ``role``."""

    path: Path
    table: LabelTable
    files: Column
    role: str

    @property
    def free(self) -> list[Column]:
        return self.table.besides(self.files)


class _Opened(NamedTuple):
    tables: list[ImageTable]
    unread: dict[Path, InputError]
    """Why each other file was not read."""


@dataclass(frozen=True)
class LabelReader:
    """Read the tables at ``paths`` that list the images under ``root``."""

    root: Path
    paths: Sequence[Path]
    file_column: str | None
    options: LabelOptions
    layout: Layout

    @cached_property
    def index(self) -> ImageIndex:
        return ImageIndex(self.root)

    @property
    def tables(self) -> list[ImageTable]:
        return self._opened.tables

    def labelled(self) -> tuple[dict[Path, Row], Labelling]:
        """Return the labelled images, and the training table. One table is read for each split."""
        if len(self.paths) == len(self.tables) == 1:  # The only table trains, whatever its name.
            chosen = [self.tables[0]._replace(role="train")]
        else:
            self._require_training_table()
            self._pass_over_unread()
            chosen = [table for role in ("train", "val", "test") for table in self._tables_for(role)]
        images: dict[Path, Row] = {}
        first = read_rows(chosen[0].table, chosen[0].files, self.options)
        self._add(images, chosen[0], first)
        if not any(row.label for row in images.values()):
            raise InputError(f"{first.origin} labels no image. Fill it in, or give another label_column.")
        for other in chosen[1:]:
            self._add(images, other, read_rows(other.table, other.files, self.options, like=first))
        labelled = {path: row for path, row in images.items() if row.label}
        require_fitting(labelled.values(), first, self.options)
        return labelled, first

    def described(self) -> dict[Path, Row]:
        """Return the splits and ids that the tables give to images whose folders are their classes."""
        self._pass_over_unread()
        training = [table for table in self.tables if table.role == "train"]
        held_out = [] if self.options.split_column is False else ["val", "test"]
        images: dict[Path, Row] = {}
        for each in (*training, *(table for role in held_out for table in self._tables_for(role))):
            self._add(images, each, read_rows(each.table, each.files, self.options, with_classes=False))
        return images

    def find(self, table: ImageTable, cell: str, role: str | None = None) -> list[Path]:
        """Return the images that a cell of ``table`` may mean."""
        return self.index.find(cell, table.path.parent, role or table.role)

    @cached_property
    def _opened(self) -> _Opened:
        tables = []
        unread = {}
        for path in self.paths:
            try:
                table = read_label_table(path, self.layout)
            except InputError as error:
                unread[path] = error
                continue
            role = self._role(path)
            # A plain list has no column of that name.
            given = self.file_column if len(table.columns) > 1 else None
            try:
                tables.append(ImageTable(path, *with_file_column(table, self.index, given), role))
            except InputError as error:
                # A contest's test images may be kept secret.
                is_secret = role != "train" and isinstance(error, NamesNoImage) and len(self.paths) > 1
                if not is_secret or known_columns(table.besides()):
                    unread[path] = error
        return _Opened(tables, unread)

    def _require_training_table(self) -> None:
        for path, error in self._opened.unread.items():
            if isinstance(error, NamesNoImage) and self._is_only_table_of_split(path):
                raise error
        if not any(table.role == "train" for table in self.tables):
            likeliest = sorted(self._opened.unread.values(), key=lambda error: isinstance(error, NoTable))
            raise (likeliest or [InputError(f"{self.root} has no table of training labels. Give labels.")])[0]

    def _is_only_table_of_split(self, path: Path) -> bool:
        if path.suffix.lower() in (".json", ".xml"):  # Such as the boxes of another task.
            return False
        in_folder = path.parent != self.root and path.suffix.lower() != ".txt"
        has_other = any(table.role == self._role(path) for table in self.tables)
        return path.name in METADATA or (bool(role_of(path.name) or in_folder) and not has_other)

    def _pass_over_unread(self) -> None:
        """Refuse a faulty table whose name says that labels or a split are in it. Others may be anything."""
        unread = {path: it for path, it in self._opened.unread.items() if not isinstance(it, NoTable)}
        for path, error in unread.items():
            matters = named_for_labels(path) or path.name in METADATA
            if (
                matters
                and not isinstance(error, NamesNoImage)
                and path.suffix.lower() not in _SIDECAR_SUFFIXES
            ):
                raise error
        for error in list(unread.values())[:_MOST_NOTED]:
            log.warning(f"Passing over a table. {error}")

    def _role(self, path: Path) -> str:
        in_folder = self.index.role(path) if path.is_relative_to(self.root) else None
        return role_of(path.name) or in_folder or "train"

    def _tables_for(self, role: str) -> list[ImageTable]:
        """Return a split's table: one named for it wins, and a spreadsheet over its twin in JSON or XML."""
        tables = [table for table in self.tables if table.role == role]
        tables = [it for it in tables if it.free] or tables
        tables = [it for it in tables if it.path.suffix.lower() not in RECORD_SUFFIXES] or tables
        tables = [it for it in tables if role_of(it.path.name)] or tables
        folders = Counter(table.path.parent for table in tables)
        one_per_folder = all(it.path.name in METADATA for it in tables) and len(folders) == len(tables)
        if len(tables) > 1 and not one_per_folder:
            raise InputError(
                f"{listed(str(it.path) for it in tables)} all list images for {role}. Give one as labels, or "
                f"move the others out of {self.root}."
            )
        return tables

    def _add(self, images: dict[Path, Row], table: ImageTable, labelling: Labelling) -> None:
        """Add a table's rows to ``images``. A row without a class still gives its image a split and ids."""
        own_role = None if table.role == "train" else table.role
        for cell, row in zip(table.files.cells, labelling.rows, strict=True):
            found = self.find(table, cell, row.role)
            if row.label and not cell:
                raise InputError(f"{table.path}: a row labelled {row.label!r} names no file. Remove it.")
            if row.label and len(found) != 1:
                problem = f"could be {found[0]} or {found[1]}" if found else f"is no image under {self.root}"
                raise InputError(f"{table.path}: {cell!r} {problem}. Give its path, or remove its row.")
            if len(found) != 1 or (not row.label and self._is_namesake(table, cell, found[0])):
                continue
            row = row._replace(role=row.role or own_role)
            images[found[0]] = _merged(images[found[0]], row, table, cell) if found[0] in images else row

    def _is_namesake(self, table: ImageTable, cell: str, path: Path) -> bool:
        """A contest numbers its test images as it does those in its training folder."""
        return table.role != "train" and cell.partition(".")[0].isdigit() and self.index.role(path) == "train"


def _merged(before: Row, row: Row, table: ImageTable, cell: str) -> Row:
    if before.label and row.label and class_key(before.label) != class_key(row.label):
        raise InputError(
            f"{table.path}: {cell!r} is labelled both {before.label!r} and {row.label!r}. "
            "Keep one label for it."
        )
    role = max(before.role, row.role, key=_ROLES.index)
    ids = tuple(dict.fromkeys(before.ids + row.ids))
    return (before if before.label else row)._replace(role=role, ids=ids)
