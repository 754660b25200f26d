"""MNIST, USPS, CIFAR-10 and STL-10: read from the data root, or downloaded for torchvision to unpack."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import check_integrity

from pstl_lightning.datamodules.images.arrays import read_npz_pair
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.sets import ArrayPictures, ImageSet
from pstl_lightning.downloads import fetch
from pstl_lightning.errors import InputError, cause_of, enough_memory
from pstl_lightning.files import cache_root, data_root

log = logging.getLogger(__name__)

DIGITS = tuple("0123456789")


class Archive(NamedTuple):
    """A published file: where torchvision looks for it under the root, its addresses and its checksum."""

    name: str
    mirrors: list[str]
    md5: str


class PublicDataModule(ImageDataModule):
    """A data set that torchvision can read.

    Args:
        data_dir: Folder that holds the data set, or will. Default: ``images`` under ``PSTL_DATA``. If it is
            read-only and lacks the data, the download goes to the user's cache folder.
    """

    title: ClassVar[str]
    dataset: ClassVar[Any]
    files: ClassVar[tuple[str, ...]]  # What torchvision unpacks.
    arrays: ClassVar[tuple[str, ...]] = ()  # Training and test .npz files that may stand in for them.

    def __init__(self, data_dir: str | Path | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_dir = data_root() / "images" if data_dir is None else Path(data_dir).expanduser()

    @classmethod
    def archives(cls) -> list[Archive]:
        """Return what to download. torchvision would fetch it itself, but give up at the first fault."""
        return [Archive(cls.dataset.filename, [cls.dataset.url], cls.dataset.tgz_md5)]

    @classmethod
    def load(cls, root: Path, train: bool, download: bool) -> tuple[Any, Any, tuple[str, ...]]:
        """Return torchvision's images, channels last or absent, their labels and the class names."""
        data = cls.dataset(root, train, download=download)
        return data.data, data.targets, tuple(data.classes) if cls.photographs else DIGITS

    def prepare_data(self) -> None:
        super().prepare_data()
        root = self._root()
        if self._holds(root):
            return
        for archive in self.archives():
            is_right = partial(check_integrity, md5=archive.md5)
            if not is_right(root / archive.name):
                remedy = "If you have a copy, point PSTL_DATA or data_dir at it."
                try:
                    fetch(archive.mirrors, root / archive.name, remedy, is_right)
                except InputError as error:
                    missing = f"{self.title} is not in {self.data_dir}"
                    raise InputError(f"{missing}, and its download failed. {error}") from error
        try:
            with enough_memory(self.title):
                self.load(root, train=False, download=True)  # It finds the archives, and unpacks them all.
        except InputError:
            raise
        except Exception as error:  # torchvision passes on whatever tarfile or its checks raise.
            raise InputError(
                f"Cannot unpack {self.title} in {root} ({cause_of(error)}). Free some space, or give "
                "another data_dir."
            ) from error

    def read(self) -> tuple[ImageSet, ImageSet | None]:
        self.prepare_data()
        root = self._root()
        if not _all_exist(root, self.files):
            train, test = read_npz_pair(root / self.arrays[0], root / self.arrays[1])
            log.info(f"{train.origin} ({len(train):,} images) stands in for the official {self.title}.")
            return train, test
        try:
            with enough_memory(self.title):
                return self._official(root, train=True), self._official(root, train=False)
        except InputError:
            raise
        except Exception as error:  # A damaged file fails anywhere in torchvision's parsers.
            places = ", ".join(sorted({str(root / Path(name).parts[0]) for name in self.files}))
            raise InputError(
                f"{self.title} is damaged ({cause_of(error)}). Delete {places} to download it again."
            ) from error

    def _official(self, root: Path, train: bool) -> ImageSet:
        images, labels, classes = self.load(root, train, download=False)
        pixels, labels = np.asarray(images), np.asarray(labels, dtype=np.int64)
        if len(pixels) != len(labels) or labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError("the labels do not fit the images")
        origin = f"{self.title} {'train' if train else 'test'}"
        pictures = ArrayPictures(pixels[..., None] if pixels.ndim == 3 else pixels, origin)
        return ImageSet(origin, pictures, labels, classes)

    def _holds(self, root: Path) -> bool:
        return _all_exist(root, self.files) or _all_exist(root, self.arrays)

    def _root(self) -> Path:
        folder = self.data_dir.absolute()
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        if self._holds(self.data_dir) or os.access(nearest, os.W_OK):
            return self.data_dir
        return cache_root() / "images"


def _all_exist(root: Path, names: tuple[str, ...]) -> bool:
    return bool(names) and all((root / name).exists() for name in names)


class MNISTDataModule(PublicDataModule):
    """MNIST (LeCun, Cortes and Burges): handwritten digits of 28x28.

    Example::

        MNISTDataModule(split="enough")
    """

    title, dataset = "MNIST", datasets.MNIST
    may_hold_duplicates = False
    files = tuple(
        f"MNIST/raw/{part}-{kind}-ubyte"
        for part in ("train", "t10k")
        for kind in ("images-idx3", "labels-idx1")
    )

    @classmethod
    def archives(cls) -> list[Archive]:
        return [
            Archive(f"MNIST/raw/{name}", [f"{mirror}{name}" for mirror in cls.dataset.mirrors], md5)
            for name, md5 in cls.dataset.resources
        ]


class USPSDataModule(PublicDataModule):
    """USPS (Hull, 1994): digits of 16x16 scanned from envelopes.

    Example::

        USPSDataModule(train_size=50)
    """

    title, dataset = "USPS", datasets.USPS
    may_hold_duplicates = False
    files = ("usps.bz2", "usps.t.bz2")

    @classmethod
    def archives(cls) -> list[Archive]:
        return [Archive(name, [url], md5) for url, name, md5 in cls.dataset.split_list.values()]


class CIFAR10DataModule(PublicDataModule):
    """CIFAR-10 (Krizhevsky, 2009): photographs of 32x32.

    Example::

        CIFAR10DataModule(train_size=1000)
    """

    title, dataset = "CIFAR-10", datasets.CIFAR10
    # These files are pickles, which torchvision opens only if they have the published checksums.
    files = ("cifar-10-batches-py/data_batch_5", "cifar-10-batches-py/test_batch")
    arrays = ("cifar10-train.npz", "cifar10-test.npz")
    photographs = True


class STL10DataModule(PublicDataModule):
    """The labelled part of STL-10 (Coates, Lee and Ng, 2011): photographs of 96x96.

    Example::

        STL10DataModule("data", train_size=400)
    """

    title, dataset = "STL-10", datasets.STL10
    files = ("stl10_binary/train_X.bin", "stl10_binary/test_X.bin")
    arrays = ("stl10-train.npz", "stl10-test.npz")
    photographs = True

    @classmethod
    def load(cls, root: Path, train: bool, download: bool) -> tuple[Any, Any, tuple[str, ...]]:
        data = cls.dataset(root, "train" if train else "test", download=download)
        return data.data.transpose(0, 2, 3, 1), data.labels, tuple(data.classes)
