"""Image files, labelled by their folders or by a table."""

import logging
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pstl_lightning.datamodules.images.class_folders import AS_CLASSES, Folders, find_splits, list_classes
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.dataset import Sample
from pstl_lightning.datamodules.images.decoding import FilePictures
from pstl_lightning.datamodules.images.label_tables import (
    Entry,
    ImageIndex,
    LabelReader,
    find_tables,
    list_entries,
)
from pstl_lightning.datamodules.images.listing import Listing, images_under, note_skipped
from pstl_lightning.datamodules.images.sets import ImageSet
from pstl_lightning.datamodules.tables import Layout
from pstl_lightning.errors import InputError
from pstl_lightning.files import find_data

log = logging.getLogger(__name__)


class ImageFolderDataModule(ImageDataModule):
    """Image files of any size and mode, in a folder named for each class or beside a table of labels.

    Example::

        ImageFolderDataModule("photos", labels="photos/labels.csv", group="patient")

    Args:
        data_dir: Folder of class folders, or of split folders such as ``train`` and ``test_set`` that hold
            them, or of images with a table of labels. A relative path may also lie under ``PSTL_DATA``.
        test_dir: Folder of class folders to test on. Without one, what training leaves over is held out.
        predict_dir: Folder of images for ``predict``, in any layout. Default: the unlabelled images of
            ``data_dir``, or else the held-out ones.
        labels: Table of file names and labels. Default: the one in ``data_dir``, if it has no class folders.
        file_column: The table's column of file names, if several name images.
        label_column: The table's column of labels, if several could be.
        group: A column of the table, or a regular expression that finds a patient or object in each file's
            name or path, such as ``^(p\\d+)_``. A group stays on one side of a split.
        class_folders: Take the folders in ``data_dir`` for classes, whatever their names and contents.
        first_frame: Read the first frame of an animation or a stack, instead of refusing it.
        sep: The table's separator, if it could be either of two.
        header: The table's row of column names, counted from 1, if it could be either of two.
        sheet: The sheet that holds the table, in a workbook with several.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        test_dir: str | Path | None = None,
        predict_dir: str | Path | None = None,
        labels: str | Path | None = None,
        file_column: str | None = None,
        label_column: str | None = None,
        group: str | None = None,
        class_folders: bool = False,
        first_frame: bool = False,
        sep: str | None = None,
        header: int | None = None,
        sheet: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data_dir, self.test_dir, self.predict_dir = data_dir, test_dir, predict_dir
        self.labels, self.file_column, self.label_column = labels, file_column, label_column
        self.group, self.class_folders, self.first_frame = group, class_folders, first_frame
        self.layout = Layout(sep, header, sheet)

    def read(self) -> tuple[ImageSet, ImageSet | None]:
        if self._folders.train:
            train, test = list_classes(self._folders.train, skip=self._test_dir), None
            if (
                not self.class_folders
                and self._tables
                and (table := self._reader.contradicts(self._tables, train))
            ):
                raise InputError(
                    f"{table} labels the images otherwise than the folders in {train.origin} do. To use it, "
                    f"give it as labels. {AS_CLASSES}"
                )
        else:
            train, test = list_entries(self._entries, self._root)
            if others := len(self._reader.index.paths) - len(self._entries):
                log.info(f"{self._root}: {others} image(s) have no label, and are left for predict.")
        if test_dir := self._test_dir or self._folders.test:
            test = list_classes([test_dir])
        return self._decode(train), None if test is None else self._decode(test)

    def read_unlabelled(self) -> ImageSet | None:
        if self.predict_dir is not None:
            folder = find_data(self.predict_dir, "predict_dir")
            paths = [folder]
            if folder.is_dir():
                paths = images_under(folder)
                note_skipped(folder)
            if not paths:
                raise InputError(
                    f"predict_dir: {folder} holds no images. Give a folder of PNG or JPEG files."
                )
        elif self.data_dir is None:
            return None
        else:
            folder = self._folders.unlabelled or self._root
            paths = images_under(folder) if self._folders.unlabelled else []
            if not self._folders.train and self._tables and self._folders.unlabelled != self._root:
                paths = [path for path in paths or self._reader.index.paths if path not in self._entries]
        if not paths:
            return None
        return ImageSet.unlabelled(str(folder), FilePictures(paths, self.first_frame, compared=False))

    def train_dataloader(self) -> DataLoader[Sample]:
        loader = super().train_dataloader()
        if self.num_workers:
            # Workers last one epoch, and so would whatever they decoded.
            images: Any = loader.dataset
            for index in np.concatenate([self.indices.train, self.indices.val]):
                images.images.pictures.read(index[None], images.preprocessing)
        return loader

    @cached_property
    def _root(self) -> Path:
        if self.data_dir is None:
            raise InputError("ImageFolderDataModule needs data_dir: a folder with one folder per class.")
        return _folder(self.data_dir, "data_dir")

    @property
    def _test_dir(self) -> Path | None:
        return None if self.test_dir is None else _folder(self.test_dir, "test_dir")

    @cached_property
    def _folders(self) -> Folders:
        if self.labels is not None or self.label_column is not None:
            return Folders([])
        return Folders([self._root]) if self.class_folders else find_splits(self._root, self._test_dir)

    @cached_property
    def _tables(self) -> list[Path]:
        if self.labels is None:
            return find_tables(self._root)
        beside = self._root / self.labels
        return [
            beside if beside.exists() and not Path(self.labels).exists() else find_data(self.labels, "labels")
        ]

    @cached_property
    def _reader(self) -> LabelReader:
        return LabelReader(
            ImageIndex(self._root), self.file_column, self.label_column, self.group, self.layout
        )

    @cached_property
    def _entries(self) -> dict[Path, Entry]:
        if not self._tables:
            raise InputError(
                f"{self._root} has no class folders for two classes or more, and no table of labels. Put "
                f"each image in a folder named for its class, such as {self._root / 'cat' / '1.jpg'}, or "
                "give labels. Unlabelled images go in predict_dir."
            )
        return self._reader.read(self._tables)

    def _decode(self, listing: Listing) -> ImageSet:
        groups = listing.groups
        if self.group is not None and len(groups) < len(listing.paths):
            groups = tuple(_group_in(path, self._root, self.group) for path in listing.paths)
        if "" in groups:
            raise InputError(f"group: {listing.paths[groups.index('')]} has no {self.group}. Fill it in.")
        pictures, labels = FilePictures(listing.paths, self.first_frame), np.array(listing.labels, np.int64)
        return ImageSet(str(listing.origin), pictures, labels, tuple(listing.classes), groups)


def _folder(path: str | Path, option: str) -> Path:
    folder = find_data(path, option)
    if not folder.is_dir():
        raise InputError(f"{option}: {folder} is a file. Give a folder with one folder per class.")
    return folder


def _group_in(path: Path, root: Path, pattern: str) -> str:
    """Return what the pattern's brackets, or all of it, match in the file's name, or else in its path."""
    inside = path.relative_to(root) if path.is_relative_to(root) else path
    try:
        found = re.search(pattern, path.name) or re.search(pattern, inside.as_posix())
    except re.error as error:
        raise InputError(f"group: {pattern!r} is no column, and no regular expression ({error}).") from error
    if found is None:
        raise InputError(
            f"group: {pattern!r} is no column of a table of labels, and no pattern that matches {path}. "
            "Give a column's name, or a regular expression such as '^([^_]+)_'."
        )
    return "/".join(filter(None, found.groups())) or found[0]
