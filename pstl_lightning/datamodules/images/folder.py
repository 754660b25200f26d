"""Images in one folder per class."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from pstl_lightning.datamodules.class_names import merge_classes
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.dataset import Sample
from pstl_lightning.datamodules.images.decoding import SUFFIXES, FilePictures, printable
from pstl_lightning.datamodules.images.sets import ImageSet
from pstl_lightning.errors import InputError
from pstl_lightning.files import find_data

log = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class Layout(NamedTuple):
    train: list[Path]
    test: Path | None
    unlabelled: Path | None


class ImageFolderDataModule(ImageDataModule):
    """Image files of any size and mode, in a folder named for each class.

    Args:
        data_dir: Folder of class folders, or a folder that holds ``train`` and ``test`` (or ``val``) folders
            of them. A relative path may also lie under ``PSTL_DATA``.
        test_dir: Folder of class folders to test on. Without one, what training leaves over is held out.
        predict_dir: Folder of images for ``predict``, in any layout. Default: the held-out images.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        test_dir: str | Path | None = None,
        predict_dir: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.data_dir, self.test_dir, self.predict_dir = data_dir, test_dir, predict_dir

    def read(self) -> tuple[ImageSet, ImageSet | None]:
        if self.data_dir is None:
            raise InputError("ImageFolderDataModule needs data_dir: a folder with one folder per class.")
        layout = _layout(_folder(self.data_dir, "data_dir"))
        test_dir = layout.test if self.test_dir is None else _folder(self.test_dir, "test_dir")
        train = _read_classes(layout.train, skip=test_dir)
        if test_dir is None:
            return train, None
        return train, _read_classes([test_dir], like=train)

    def read_unlabelled(self) -> ImageSet | None:
        if self.predict_dir is not None:
            folder: Path | None = find_data(self.predict_dir, "predict_dir")
        else:
            folder = None if self.data_dir is None else _layout(_folder(self.data_dir, "data_dir")).unlabelled
        if folder is None:
            return None
        paths = _images_under(folder) if folder.is_dir() else [folder]
        if not paths:
            raise InputError(f"predict_dir: {folder} holds no images. Give a folder of PNG or JPEG files.")
        pictures = _pictures(paths)
        if set(pictures.levels) != {"8 bits"} and self.data_dir is not None and folder != Path(self.data_dir):
            pictures = _pictures(paths, like=self._sets[0])
        return ImageSet.unlabelled(str(folder), pictures)

    def train_dataloader(self) -> DataLoader[Sample]:
        if self.num_workers:
            # Workers last one epoch, and so would whatever they decoded.
            for index in np.concatenate([self.indices.train, self.indices.val]):
                self._sets[0].pictures.read(index[None], self.preprocessing)
        return super().train_dataloader()


def _folder(path: str | Path, option: str) -> Path:
    folder = find_data(path, option)
    if not folder.is_dir():
        raise InputError(f"{option}: {folder} is a file. Give a folder with one folder per class.")
    return folder


def _layout(root: Path) -> Layout:
    """Tell a folder of classes, one of which may be trains, from a folder of splits."""
    folders, files = _entries(root)
    by_name = {folder.name.lower(): folder for folder in folders}
    train = next((by_name[name] for name in TRAIN_NAMES if name in by_name), None)
    others = [by_name[name] for name in TEST_NAMES if name in by_name]
    only_splits = len(folders) == len(others) + 1
    if train is None or not (others or only_splits):
        return Layout([root], None, root if not folders and any(map(_is_image, files)) else None)
    labelled = [folder for folder in others if _entries(folder)[0]]
    unlabelled = next((folder for folder in others if folder not in labelled and _images_under(folder)), None)
    return Layout([train, *labelled[1:]], labelled[0] if labelled else None, unlabelled)


def _read_classes(roots: Sequence[Path], skip: Path | None = None, like: ImageSet | None = None) -> ImageSet:
    classes: list[str] = []
    paths: list[Path] = []
    labels: list[int] = []
    for root in roots:
        folders, files = _entries(root)
        found = [[] if skip and folder.samefile(skip) else _images_under(folder) for folder in folders]
        names = [printable(folder.name) for folder, images in zip(folders, found, strict=True) if images]
        classes, places = merge_classes(classes, names)
        for label, images in zip(places, filter(None, found), strict=True):
            paths += images
            labels += [label] * len(images)
        if paths and (loose := sum(map(_is_image, files))):
            log.warning(f"{root}: ignoring {loose} image(s) that lie in no class folder.")
    if not paths:
        raise InputError(
            f"{roots[0]} has no class folders with images. Put each image in a folder named for its class, "
            f"such as {roots[0] / 'cat' / '1.jpg'}; unlabelled images go in predict_dir."
        )
    return ImageSet(str(roots[0]), _pictures(paths, like), np.array(labels, dtype=np.int64), tuple(classes))


def _pictures(paths: Sequence[Path], like: ImageSet | None = None) -> FilePictures:
    levels = like.pictures.levels if like and isinstance(like.pictures, FilePictures) else None
    return FilePictures(paths, levels)


def _images_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    real = folder.resolve()
    if real in above:  # A link back up the tree.
        return []
    folders, files = _entries(folder)
    deeper = [path for inner in folders for path in _images_under(inner, above | {real})]
    return [path for path in files if _is_image(path)] + deeper


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the folders and the files, sorted, without hidden and system ones."""
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    shown = [(name, is_dir) for name, is_dir in entries if name[0] != "." and name not in SYSTEM_FOLDERS]
    return [folder / n for n, is_dir in shown if is_dir], [folder / n for n, is_dir in shown if not is_dir]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES
