"""From what tables say about images to the training and the test images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pstl_lightning.datamodules.images.image_index import ImageIndex
from pstl_lightning.datamodules.images.label_tables import METADATA, ImageTable, LabelReader, named_for_labels
from pstl_lightning.datamodules.images.listing import Listing
from pstl_lightning.datamodules.labels import Labelling, Row, encode_labels
from pstl_lightning.datamodules.labels.classes import (
    class_key,
    from_one_hot,
    tidy_label,
)
from pstl_lightning.datamodules.labels.label_columns import LabelColumns, known_columns, unexplained
from pstl_lightning.datamodules.labels.roles import tested_role
from pstl_lightning.errors import InputError


def list_rows(
    images: Mapping[Path, Row], first: Labelling, index: ImageIndex
) -> tuple[Listing, Listing | None]:
    """Return the training and the test images, with the labels of their rows."""
    roles = {path: row.role or index.role(path) or "train" for path, row in images.items()}
    tested = tested_role(set(roles.values()))

    def listing(paths: list[Path]) -> Listing:
        labels, classes = encode_labels([images[path] for path in paths], first, images.values())
        return Listing(index.root, paths, labels, list(classes))

    ordered = sorted(images)
    test = [path for path in ordered if roles[path] == tested]
    return listing([path for path in ordered if roles[path] != tested]), listing(test) if test else None


def hold_out_rows(
    folders: Listing, images: Mapping[Path, Row], has_test: bool
) -> tuple[Listing, Listing | None]:
    """Part the images in class folders into those that train and those that a table holds out."""
    roles = [(images[path].role if path in images else None) or "train" for path in folders.paths]
    tested = "test" if has_test else tested_role(set(roles))
    if tested not in roles or set(roles) == {tested}:
        return folders, None

    def listing(rows: list[int]) -> Listing:
        paths = [folders.paths[row] for row in rows]
        return Listing(folders.origin, paths, folders.labels[rows], folders.classes)

    training = [row for row, role in enumerate(roles) if role != tested]
    return listing(training), listing([row for row, role in enumerate(roles) if role == tested])


def table_overrules(reader: LabelReader, folders: Listing) -> bool:
    """Tell whether a table's classes are read in place of the folders'. Refuse where either could be meant.

    The folders are the classes unless a table of labels sorts the images in another way.
    """
    classes = dict(zip(folders.paths, folders.labels, strict=True))
    for table in reader.tables:
        known = known_columns(table.free)
        options = known or _possible_labels(table)
        found = (reader.find(table, cell) for cell in table.files.cells)
        places = [classes.get(paths[0]) if len(paths) == 1 else None for paths in found]
        if not options or any(_sorts_alike(_cells(table, option), places) for option in options):
            continue
        if table.table.exported or (known and table.path.name in METADATA):
            return True
        raise InputError(
            f"{table.path} labels the images otherwise than the folders in {folders.origin} do. To use the "
            f"table, give its column of classes as label_column. To use the folders, give {folders.origin} "
            "as data_dir and set class_folders to true."
        )
    return False


def _possible_labels(table: ImageTable) -> list[LabelColumns]:
    """Return the columns that could be the classes, if the table's own name says that it has some."""
    columns = unexplained(table.free)
    only_one = table.path.name in METADATA and len(columns) == 1
    if not (table.table.exported or named_for_labels(table.path) or only_one):
        return []
    return [LabelColumns([column]) for column in columns if column.repeats]


def _cells(table: ImageTable, option: LabelColumns) -> list[str]:
    return (
        from_one_hot(table.table, option.columns, table.files) if option.one_hot else option.columns[0].cells
    )


def _sorts_alike(cells: Sequence[str], places: Sequence[int | None]) -> bool:
    """Tell whether each folder has one label, and each label one folder."""
    written = {(place, cell) for place, cell in zip(places, cells, strict=True) if place is not None and cell}
    pairs = {(place, class_key(tidy_label(cell))) for place, cell in written}
    return len(pairs) == len({place for place, _ in pairs}) == len({label for _, label in pairs})
