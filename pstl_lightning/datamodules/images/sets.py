"""Labelled images as they were read, before any split."""

import copy
import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pstl_lightning.datamodules.images.duplicates import Sketches, sketch
from pstl_lightning.datamodules.images.pixels import (
    Ranges,
    depth,
    extremes,
    holds,
    remove_alpha,
    to_uint8,
    usual_range,
)
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.sets import Inputs, SampleSet
from pstl_lightning.networks.preprocessing import Preprocessing

CHUNK_VALUES = 2**22


class Pictures(Inputs, Protocol):
    """Where pixels come from: an array or files."""

    @property
    def sketches(self) -> Sketches:
        """What each image's resized or recompressed duplicates share with it."""

    @property
    def extremes(self) -> Ranges:
        """The lowest and highest pixel values of each depth."""

    def within(self, ranges: Ranges) -> "Pictures":
        """Return the same pictures, read with these values as black and white."""

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        """Return uint8 images at the network's size: (images, 1 or 3 channels, height, width)."""


class ImageSet(SampleSet[Pictures]):
    """Pictures with their labels: ``ImageSet(origin, pictures, labels, classes)``."""

    @property
    def pictures(self) -> Pictures:
        return self.inputs


class ArrayPictures:
    """An array of shape (images, height, width, 1 to 4 channels), kept at its own size and depth.

    It is hashed in the range of ``like`` if that holds its values, so that a repeat is found in both.
    """

    def __init__(self, pixels: NDArray[Any], origin: str, like: "ArrayPictures | None" = None) -> None:
        self.pixels = pixels
        self.origin = origin
        kind = depth(pixels)
        values = extremes(pixels)
        self.extremes: Ranges = {kind: values}
        self.levels = usual_range(kind, values) or (values[0], values[1] + 1e-6)
        if like and pixels.dtype != bool and kind in like.extremes and holds(like.levels, kind, values):
            self.levels = like.levels
        self.digests = np.array(
            [digest(image) for chunk in self._chunks() for image in chunk], dtype=np.int64
        )

    @cached_property
    def sketches(self) -> Sketches:
        return np.concatenate([sketch(chunk) for chunk in self._chunks()])

    def within(self, ranges: Ranges) -> "ArrayPictures":
        other = copy.copy(self)
        other.levels = ranges[depth(self.pixels)]
        return self if other.levels == self.levels or self.pixels.dtype == bool else other

    def name(self, index: int) -> str:
        return f"{self.origin}[{index}]"

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        return preprocessing.fit(torch.from_numpy(self._opaque(self.pixels[indices])).permute(0, 3, 1, 2))

    def __len__(self) -> int:
        return len(self.pixels)

    def _chunks(self) -> Iterator[NDArray[np.uint8]]:
        step = CHUNK_VALUES // self.pixels[0].size + 1
        return (self._opaque(self.pixels[at : at + step]) for at in range(0, len(self.pixels), step))

    def _opaque(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        images = to_uint8(pixels, *self.levels)
        return np.stack([remove_alpha(image) for image in images]) if images.shape[3] in (2, 4) else images


def digest(image: NDArray[Any]) -> int:
    """Hash a (height, width, channels) uint8 image. A grey one hashes alike with one channel or three."""
    if image.shape[-1] == 3 and all(np.array_equal(image[..., 0], image[..., other]) for other in (1, 2)):
        image = image[..., :1]
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(image).data).digest()[:8], signed=True)
