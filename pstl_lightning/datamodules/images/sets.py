"""Labelled images as they were read, before any split."""

import hashlib
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pstl_lightning.datamodules.class_names import merge_classes
from pstl_lightning.errors import InputError
from pstl_lightning.networks.preprocessing import Preprocessing

Indices = NDArray[np.int64]


class Pictures(Protocol):
    """Where pixels come from: an array or files."""

    @property
    def digests(self) -> Indices:
        """A number per image that depends on its pixels alone."""

    def name(self, index: int) -> str:
        """Return what ``predict`` calls this image."""

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        """Return uint8 images at the network's size: (images, 1 or 3 channels, size, size)."""


@dataclass(frozen=True)
class ImageSet:
    """Pictures with labels that index ``classes``; ``origin`` names them in messages."""

    origin: str
    pictures: Pictures
    labels: Indices
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def unlabelled(cls, origin: str, pictures: Pictures) -> "ImageSet":
        return cls(origin, pictures, np.zeros_like(pictures.digests), ())


class ArrayPictures:
    """A uint8 array of shape (images, height, width, 1 or 3 channels), kept at its own size."""

    def __init__(self, pixels: NDArray[np.uint8], origin: str) -> None:
        self.pixels, self.origin = pixels, origin
        self.digests = np.array([digest(image) for image in pixels], dtype=np.int64)

    def name(self, index: int) -> str:
        return f"{self.origin}[{index}]"

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        return preprocessing.fit(torch.from_numpy(self.pixels[indices]).permute(0, 3, 1, 2))


def digest(image: NDArray[Any]) -> int:
    """Hash a (height, width, channels) uint8 image. A grey one hashes alike with one channel or three."""
    if image.shape[-1] == 3 and all(np.array_equal(image[..., 0], image[..., other]) for other in (1, 2)):
        image = image[..., :1]
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8], signed=True)


def share_classes(train: ImageSet, test: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Give both sets one list of classes: those of ``train``, then any that only ``test`` has."""
    classes, places = merge_classes(train.classes, test.classes)
    if min(places) >= len(train.classes):
        ours, theirs = (f"{each.origin} ({shorten(', '.join(each.classes), 50)})" for each in (train, test))
        raise InputError(f"{theirs} shares no class with {ours}. Give the classes the same names in both.")
    labels = np.array(places, dtype=np.int64)[test.labels]
    return replace(train, classes=tuple(classes)), replace(test, labels=labels, classes=tuple(classes))
