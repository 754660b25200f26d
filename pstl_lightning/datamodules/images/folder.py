"""Image files, labelled by their folders or by a table."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pstl_lightning.datamodules.images.class_folders import Folders, find_splits, list_classes, unlabelled_in
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.decoding import FilePictures
from pstl_lightning.datamodules.images.file_groups import group_files
from pstl_lightning.datamodules.images.label_tables import LabelReader, find_tables
from pstl_lightning.datamodules.images.listing import Listing, images_under, note_skipped
from pstl_lightning.datamodules.images.sets import ImageSet
from pstl_lightning.datamodules.images.table_listings import hold_out_rows, list_rows, table_overrules
from pstl_lightning.datamodules.labels import Labelling, LabelOptions, Row
from pstl_lightning.datamodules.supervised.dataset import Sample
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
        label_column: The table's column of classes or numbers, or a list of columns. For a classifier those
            have 0 and 1: several labels an image, or classes if each row has exactly one 1. For a regressor
            they are several targets.
        group: A column of the table, or a regular expression that finds a patient or object in each file's
            name or path, such as ``^(p\\d+)_``. A group stays on one side of a split. A column such as
            ``patient`` groups by itself, unless this is false.
        class_folders: Take the folders in ``data_dir`` for classes, whatever their names and contents.
        first_frame: Read the first frame of an animation or a stack, instead of refusing it.
        sep: The table's separator, if it could be either of two.
        header: The table's row of column names, counted from 1, if it could be either of two.
        sheet: The sheet that holds the table, in a workbook with several.
        split_column: The table's column of ``train``, ``val`` and ``test``, or one of 0 and 1 such as
            ``is_test``. False says that no column names splits.
        missing_labels: The cells, besides blank ones, that mean no label. With ``[]``, ``NA`` is a class.
        as_classes: Take each cell for a class, though it looks like a measurement or several labels.
        label_separator: What parts several labels in one cell, such as ``;``. A blank cell then has none.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        test_dir: str | Path | None = None,
        predict_dir: str | Path | None = None,
        labels: str | Path | None = None,
        file_column: str | None = None,
        label_column: list[str] | str | None = None,
        group: bool | str | None = None,
        class_folders: bool = False,
        first_frame: bool = False,
        sep: str | None = None,
        header: int | None = None,
        sheet: str | None = None,
        split_column: bool | str | None = None,
        missing_labels: list[str | int] | None = None,
        as_classes: bool = False,
        label_separator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data_dir = data_dir
        self.test_dir = test_dir
        self.predict_dir = predict_dir
        self.labels = labels
        self.file_column = file_column
        self.class_folders = class_folders
        self.first_frame = first_frame
        self.layout = Layout(sep, header, sheet)
        missing = None if missing_labels is None else list(map(str, missing_labels))
        self.label_options = LabelOptions(
            label_column,
            None if split_column is True else split_column,
            None if group is True else group,
            missing,
            as_classes,
            label_separator,
        )

    def read(self) -> tuple[ImageSet, ImageSet | None]:
        test_dir = self._test_dir
        if self._classes is None:
            rows, first = self._labelled
            train, test = list_rows(rows, first, self._reader.index)
            if others := len(self._reader.index.paths) - len(rows):
                log.info(f"{self._root}: {others} image(s) have no label, and are left for predict.")
        else:
            rows = self._reader.described()
            test_dir = test_dir or self._folders.test
            train, test = hold_out_rows(self._classes, rows, has_test=test_dir is not None)
        if test_dir is not None:
            test = list_classes([test_dir], any_name=self.class_folders)
        listings = [train] if test is None else [train, test]
        tables = [each.table for each in self._reader.tables]
        groups = group_files(listings, rows, tables, self.label_options.group or None, self._root)
        return self._decode(train, groups[0]), None if test is None else self._decode(test, groups[1])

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
            paths = self._without_label()
        if not paths:
            return None
        return ImageSet.unlabelled(str(folder), FilePictures(paths, self.first_frame, compared=False))

    def train_dataloader(self) -> DataLoader[Sample]:
        loader = super().train_dataloader()
        if self.num_workers:
            # Workers last one epoch, and so would whatever they decoded.
            images: Any = loader.dataset
            for index in np.concatenate([self.indices.train, self.indices.val]):
                images.samples.inputs.read(index[None], images.preprocessing)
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
        options = self.label_options
        if any(it is not None for it in (self.labels, options.label_column, options.label_separator)):
            return Folders([])
        return Folders([self._root]) if self.class_folders else find_splits(self._root, self._test_dir)

    @cached_property
    def _classes(self) -> Listing | None:
        """The images in class folders, or None if a table has the classes."""
        if not self._folders.train:
            return None
        folders = list_classes(self._folders.train, skip=self._test_dir, any_name=self.class_folders)
        return None if not self.class_folders and table_overrules(self._reader, folders) else folders

    @cached_property
    def _reader(self) -> LabelReader:
        if self.labels is None:
            tables = find_tables(self._root)
        elif (self._root / self.labels).exists() and not Path(self.labels).exists():
            tables = [self._root / self.labels]
        else:
            tables = [find_data(self.labels, "labels")]
        options = replace(self.label_options, numbers=self.wants_numbers)
        return LabelReader(self._root, tables, self.file_column, options, self.layout)

    @cached_property
    def _labelled(self) -> tuple[dict[Path, Row], Labelling]:
        if not self._reader.paths:
            raise InputError(
                f"{self._root} has no class folders for two classes or more, and no table of labels. Put "
                f"each image in a folder named for its class, such as {self._root / 'cat' / '1.jpg'}, or "
                "give labels. Unlabelled images go in predict_dir."
            )
        return self._reader.labelled()

    def _without_label(self) -> list[Path]:
        """Return the images of ``data_dir`` that have no class."""
        folder = self._folders.unlabelled
        paths = images_under(folder) if folder else []
        if self._classes is not None:
            return paths + ([] if self.class_folders else unlabelled_in(self._folders.train))
        if not self._reader.paths or folder == self._root:
            return paths
        return [path for path in paths or self._reader.index.paths if path not in self._labelled[0]]

    def _decode(self, listing: Listing, groups: tuple[str, ...]) -> ImageSet:
        pictures = FilePictures(listing.paths, self.first_frame)
        return ImageSet(str(listing.origin), pictures, listing.labels, tuple(listing.classes), groups)


def _folder(path: str | Path, option: str) -> Path:
    folder = find_data(path, option)
    if not folder.is_dir():
        raise InputError(f"{option}: {folder} is a file. Give a folder with one folder per class.")
    return folder
