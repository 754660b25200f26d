"""Labels from a table that lies beside the images."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pstl_lightning.datamodules.images.listing import Listing, entries, images_under, role_of
from pstl_lightning.datamodules.tables import Layout, read_table
from pstl_lightning.datamodules.tables.cells import tidy
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".csv.gz")
NO_LABEL = ("", "?", "na", "n/a", "#n/a", "nan", "null", "<na>")
_LABEL_NAME = re.compile(
    r"(labels?|class(es)?|category|target|diagnosis|dx|y)([ _-]?(name|id))?", re.IGNORECASE
)

Columns = list[tuple[str, list[str]]]


class Entry(NamedTuple):
    """What a table says about one image."""

    label: str
    role: str
    group: str | None


def find_tables(root: Path) -> list[Path]:
    """Return the tables in ``root`` and in its split folders. A contest's sample submission has no labels."""
    folders = [root, *(folder for folder in entries(root)[0] if role_of(folder.name))]
    tables = [path for folder in folders for path in entries(folder)[1]]
    return [
        it
        for it in tables
        if it.name.lower().endswith(TABLE_SUFFIXES)
        and not re.search("(?i)submission|readme|licen[cs]e", it.name)
    ]


class ImageIndex:
    """Find an image by any tail of its path, with or without the suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, images_under(root)
        self._by_key: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            parts = _parts(path.relative_to(root).as_posix())
            names = {parts[-1], stem := parts[-1].rpartition(".")[0], _whole(stem)}
            for key in {"/".join([*parts[at:-1], name]) for at in range(len(parts)) for name in names}:
                self._by_key[key].append(path)

    def find(self, cell: str, role: str) -> list[Path]:
        """Return the images that ``cell`` may name. Of namesakes, those in the folder of ``role`` win."""
        parts = _parts(_whole(cell))
        tails = (self._by_key.get("/".join(parts[at:])) for at in range(len(parts)))
        found = next(filter(None, tails), [])
        return (
            found if len(found) < 2 else [it for it in found if (self.role(it) or "train") == role] or found
        )

    def role(self, path: Path) -> str | None:
        """Return the role of the split folder that ``path`` lies in."""
        top, *below = path.relative_to(self.root).parts
        return role_of(top) if below else None


@dataclass(frozen=True)
class LabelReader:
    """Read tables of file names and labels, with the columns that the user chose or that leave no doubt."""

    index: ImageIndex
    file_column: str | None
    label_column: str | None
    group: str | None
    layout: Layout

    def read(self, tables: Sequence[Path]) -> dict[Path, Entry]:
        """Return the labelled images. Of several tables, one is read for each role."""
        by_role: dict[str, list[tuple[Path, Columns]]] = defaultdict(list)
        refusals = []
        for table in tables:
            role = self._role(table) if len(tables) > 1 else "train"
            try:
                by_role[role].append((table, self._columns(table, role)))
            except InputError as error:
                if role == "train" and role_of(table.name):
                    raise
                refusals.append(error)
        if not by_role["train"]:
            raise (
                refusals or [InputError(f"{self.index.root} has no table of training labels. Give labels.")]
            )[0]
        for refusal in refusals:
            log.warning(f"Passing over a table. {refusal}")
        images: dict[Path, Entry] = {}
        label_column = self.label_column
        for role in ("train", "val", "test"):
            candidates = by_role[role]
            named = [it for it in candidates if role_of(it[0].name)] or candidates
            if len(named) > 1:
                raise InputError(f"{listed(str(it[0]) for it in named)} all list images. Give one as labels.")
            for table, columns in named:
                # A contest's test table has no labels.
                if role == "train" or str(label_column).casefold() in (it[0].casefold() for it in columns):
                    label_column = self._add(images, table, columns, role, label_column)
        return images

    def contradicts(self, tables: Sequence[Path], folders: Listing) -> Path | None:
        """Return a table whose column of labels sorts the images otherwise than their folders do."""
        classes = dict(zip(folders.paths, folders.labels, strict=True))
        for table in tables:
            with suppress(InputError):
                (_, files), *others = self._columns(table, "train")
                columns = [cells for name, cells in others if _LABEL_NAME.fullmatch(name)]
                places = [classes.get(next(iter(self.index.find(cell, "train")), table)) for cell in files]
                pairs = [
                    {it for it in zip(places, cells, strict=True) if it[0] is not None and it[1]}
                    for cells in columns
                ]
                if pairs and all(len(it) > len(dict(it)) for it in pairs):
                    return table
        return None

    def _role(self, table: Path) -> str:
        return role_of(table.name) or self.index.role(table) or "train"

    def _columns(self, table: Path, role: str) -> Columns:
        """Return the columns by name, those of the files first."""
        frame = read_table(table, str(table), self.layout)
        columns = [(name, list(cells)) for name, cells in frame.items()]
        if self.file_column is not None:
            files = _column(columns, self.file_column, "file_column", table)
        else:
            files = self._file_column(columns, table, role)
        columns = [files, *(it for it in columns if it is not files)]
        if not files[0].isalpha() and self.index.find(files[0], role):  # There is no header.
            return [(f"column {at + 1}", [name, *cells]) for at, (name, cells) in enumerate(columns)]
        return columns

    def _file_column(self, columns: Columns, table: Path, role: str) -> tuple[str, list[str]]:
        found = [[self.index.find(cell, role)[:1] for cell in cells] for _, cells in columns]
        # Row numbers may name 1.png by chance, so names with a suffix count for more.
        scores = [
            (len({paths[0] for paths in each if paths}) * (1 + ("." in cells[0])), bool(name))
            for each, (name, cells) in zip(found, columns, strict=True)
        ]
        best = [at for at, score in enumerate(scores) if score == max(scores)]
        if not max(scores)[0]:
            raise InputError(
                f"{table}: no column names an image under {self.index.root}. Add a column of file names, or "
                "correct data_dir."
            )
        if any(found[at] != found[best[0]] for at in best):
            names = listed(columns[at][0] for at in best)
            raise InputError(f"{table}: the columns {names} all name images. Give one as file_column.")
        return columns[best[0]]

    def _add(
        self, images: dict[Path, Entry], table: Path, columns: Columns, role: str, label_column: str | None
    ) -> str:
        """Add a table's rows to ``images``, and return the name of its column of labels."""
        (file_name, files), *others = columns
        groups = next((it for it in others if it[0] == self.group), None)
        splits = next((it for it in others if it[0] != label_column and _names_splits(it[1])), None)
        others = [it for it in others if it is not groups and it is not splits]
        label_name, labels = (
            _column(columns, label_column, "label_column", table)
            if label_column
            else _label_column(others, table)
        )
        log.info(f"{table}: files are in the column {file_name!r}, and labels in {label_name!r}.")
        for row, (cell, label) in enumerate(zip(files, map(_label, labels), strict=True)):
            if label.casefold() in NO_LABEL:
                continue
            own = role_of(splits[1][row]) if splits else None
            found = self.index.find(cell, own or role)
            if len(found) != 1:
                problem = (
                    f"could be {found[0]} or {found[1]}" if found else f"is no image under {self.index.root}"
                )
                raise InputError(f"{table}: {cell!r} {problem}. Give its path, or remove its row.")
            own = own or (role if role != "train" else self.index.role(found[0])) or role
            entry = Entry(label, own, groups[1][row] if groups else None)
            if (before := images.setdefault(found[0], entry)).label != label:
                both = f"{before.label!r} and {label!r}"
                raise InputError(f"{table}: {cell!r} is labelled both {both}. Keep one label for it.")
        if not images:
            raise InputError(f"{table} labels no image. Fill in the column {label_name!r}.")
        return label_name


def list_entries(images: dict[Path, Entry], origin: Path) -> tuple[Listing, Listing | None]:
    """Return the training and the test images. Those marked ``val`` are the test set if there is no other."""
    # "Cat" is "cat", but "A" is not "a".
    spellings = Counter(entry.label for entry in images.values())
    usual = {label.casefold(): label for label, _ in reversed(spellings.most_common())}
    names = {label: usual[label.casefold()] if len(label) > 1 else label for label in spellings}
    roles = {entry.role for entry in images.values()}
    tested = next((role for role in ("test", "val") if role in roles and len(roles) > 1), None)

    def listing(paths: list[Path]) -> Listing:
        classes = {name: at for at, name in enumerate(sorted({names[images[path].label] for path in paths}))}
        labels = [classes[names[images[path].label]] for path in paths]
        groups = tuple(group for path in paths if (group := images[path].group) is not None)
        return Listing(origin, paths, labels, list(classes), groups)

    train, test = (
        [it for it in sorted(images) if (images[it].role == tested) == side] for side in (False, True)
    )
    return listing(train), listing(test) if test else None


def _column(columns: Columns, name: str, option: str, table: Path) -> tuple[str, list[str]]:
    found = [it for it in columns if it[0].casefold() == name.casefold()]
    if len(found) != 1:
        names = listed(it[0] for it in columns)
        raise InputError(f"{option}: {table} has {len(found)} columns called {name!r}. Choose from {names}.")
    return found[0]


def _label_column(columns: Columns, table: Path) -> tuple[str, list[str]]:
    filled = [it for it in columns if any(it[1])]
    likely = (
        [it for it in columns if _LABEL_NAME.fullmatch(it[0])] or [it for it in filled if it[0]] or filled
    )
    if len(likely) != 1:
        raise InputError(
            f"{table}: cannot tell which column holds the classes ({listed(it[0] for it in likely)}). "
            "Give one as label_column."
        )
    return likely[0]


def _names_splits(cells: Sequence[str]) -> bool:
    roles = {role_of(cell) for cell in set(cells)}
    return "train" in roles and None not in roles and len(set(cells)) <= 3


def _parts(name: str) -> list[str]:
    return re.split(r"[/\\]+", tidy(name).casefold())


def _label(cell: str) -> str:
    """pandas writes the class 1 as ``1.0`` in a column with blanks."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(unicodedata.normalize("NFC", cell).split()))


def _whole(text: str) -> str:
    """Spreadsheets and pandas write ``007`` as ``7`` or ``7.0``."""
    number = re.fullmatch(r"(-?\d{1,18})(?:[.,]0+)?", text, re.ASCII)
    return str(int(number[1])) if number else text
