"""Choose the column of a table that names the images."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pstl_lightning.datamodules.images.decoding import SUFFIXES
from pstl_lightning.datamodules.images.image_index import ImageIndex, is_whole
from pstl_lightning.datamodules.labels import Column, LabelTable
from pstl_lightning.datamodules.labels.label_columns import LABEL_NAME
from pstl_lightning.datamodules.labels.table import names_of, with_name
from pstl_lightning.datamodules.tables.names import bare, person_word
from pstl_lightning.errors import InputError

_FILE_NAME = re.compile(r"(image|img|photo|picture|file)(file)?(name|path|id|url)?|path")
_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, sorted(SUFFIXES)))})($|\?)", re.IGNORECASE)


class NamesNoImage(InputError):
    """The table is about something else, or its images are not there."""


def with_file_column(table: LabelTable, index: ImageIndex, given: str | None) -> tuple[LabelTable, Column]:
    """Return the table and its column of files. A first row that names an image is no header."""
    files = table.named(given, "file_column") if given is not None else _find(table, index)
    if files.name.isalpha() or not index.named_by(files.name):
        return table, files
    ordered = [files, *table.besides(files)]
    columns = [Column(f"column {at}", [it.name, *it.cells]) for at, it in enumerate(ordered, start=1)]
    return replace(table, columns=columns), columns[0]


def _find(table: LabelTable, index: ImageIndex) -> Column:
    naming = {it: sum(bool(index.named_by(cell)) for cell in it.values) for it in table.besides()}
    most = max(naming.values(), default=0)
    if not most:
        shown = next((f" such as {min(it.values)[:80]!r}" for it in naming if _has_suffixes(it)), "")
        raise NamesNoImage(
            f"{table.file}: no column names an image under {index.root}. Correct data_dir, or the file "
            f"names{shown}."
        )
    words = [it for it, count in naming.items() if count > most / 2 and not all(map(is_whole, it.values))]
    fitting = (
        _fullest(words) if words else _numbers(table, [it for it, count in naming.items() if count], index)
    )
    if all(_agree(fitting[0], other, index) for other in fitting[1:]):
        return max(fitting, key=lambda it: (_has_suffixes(it), bool(with_name(_FILE_NAME, [it]))))
    return table.choose(fitting, _FILE_NAME, "file_column", "the images' files")


def _fullest(columns: Sequence[Column]) -> list[Column]:
    """Return the columns with a known name, or else those that are filled in every row."""
    return with_name(_FILE_NAME, columns) or [it for it in columns if all(it.cells)] or list(columns)


def _numbers(table: LabelTable, naming: Sequence[Column], index: ImageIndex) -> list[Column]:
    """Any counter names ``1.jpg`` by chance, so numbers are taken only if nothing else could be meant."""
    own = [it for it in naming if not LABEL_NAME.fullmatch(bare(it.name)) and not person_word(it.name)]
    most = max(len(column.values) for column in naming)
    varied = [it for it in own if len(it.values) >= most * _least_variety(it)]
    varied = varied or [it for it in naming if len(it.values) == most]
    if known := with_name(_FILE_NAME, varied):
        return known
    if spelt_out := [it for it in table.besides(*varied) if _has_suffixes(it)]:
        cells = (cell for cell in spelt_out[0].cells if cell and not index.named_by(cell))
        raise InputError(
            f"{table.file}: {next(cells, spelt_out[0].cells[0])[:80]!r} in the column {spelt_out[0].name!r} "
            f"is no image under {index.root}. Correct it or, if the numbers in {names_of(varied)} name the "
            "images, give that column as file_column."
        )
    # pandas and R write a counter without a name.
    return [it for it in varied if bare(it.name) not in ("", "unnamed0")] or varied


def _least_variety(column: Column) -> float:
    """Return the share of its numbers that must differ. Ages repeat; ids do with several annotators."""
    return 0.25 if bare(column.name).endswith(("id", "no", "nr", "num", "number")) else 0.9


def _has_suffixes(column: Column) -> bool:
    return sum(bool(_SUFFIX.search(cell)) for cell in column.values) > len(column.values) / 2


def _agree(ours: Column, theirs: Column, index: ImageIndex) -> bool:
    pairs = zip(ours.cells, theirs.cells, strict=True)
    return all(index.named_by(one)[:1] == index.named_by(other)[:1] for one, other in pairs)
