"""Decode image files of any common format, mode and orientation."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from pstl_lightning.datamodules.images.pixels import remove_alpha, to_uint8, value_range
from pstl_lightning.datamodules.images.sets import Indices, digest
from pstl_lightning.errors import InputError
from pstl_lightning.networks.preprocessing import Preprocessing

# Naming the formats keeps a mislabelled file from decoders that start other programs, as EPS does.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
READABLE = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .jp2 .avif"
# Pictures all the same: skipping them as stray files would silently shrink a class.
UNREADABLE = ".heic .heif .jxl .dcm .dng .cr2 .cr3 .nef .arw"
SUFFIXES = frozenset(READABLE.split() + UNREADABLE.split())
MAX_PIXELS = 120_000_000
MAX_ASPECT = 100
CACHE_BYTES = 2**30

Levels = tuple[float, float]


class FilePictures:
    """Image files, each decoded once to check it. Up to 1 GiB of them is kept at the network's size.

    Files deeper than 8 bits share one black and white level for integers and one for floats, so that a dark
    picture stays dark. ``levels`` starts them from those of other files.
    """

    def __init__(self, paths: Sequence[Path], levels: Mapping[str, Levels] | None = None) -> None:
        self.paths = list(paths)
        self.levels = dict(levels or {})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS applies instead.
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                scans = list(pool.map(_scan, self.paths))
        self.digests = np.array([found for found, _, _ in scans], dtype=np.int64)
        for _, kind, (black, white) in scans:
            darkest, brightest = self.levels.get(kind, (black, white))
            self.levels[kind] = min(black, darkest), max(white, brightest)
        self._cache: dict[tuple[int, Preprocessing], NDArray[np.uint8]] = {}

    def name(self, index: int) -> str:
        return printable(str(self.paths[index]))

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        images = np.stack([self._fitted(int(index), preprocessing) for index in indices])
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def _fitted(self, index: int, preprocessing: Preprocessing) -> NDArray[np.uint8]:
        image = self._cache.get((index, preprocessing))
        if image is None:
            pixels = _decode(self.paths[index])
            pixels = to_uint8(pixels, *self.levels[_depth(pixels)])
            whole = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            image = np.asarray(preprocessing.fit(whole).convert("RGB"))
            if len(self._cache) * image.nbytes < CACHE_BYTES:
                self._cache[index, preprocessing] = image
        return image


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _depth(pixels: NDArray[Any]) -> str:
    return "8 bits" if pixels.dtype == np.uint8 else "float" if pixels.dtype.kind == "f" else "integer"


def _scan(path: Path) -> tuple[int, str, Levels]:
    pixels = _decode(path)
    try:
        levels = (0.0, 255.0) if pixels.dtype == np.uint8 else value_range(pixels)
    except ValueError as error:
        raise _unreadable(path, error) from error
    return digest(to_uint8(pixels, *levels)), _depth(pixels), levels


def _decode(path: Path) -> NDArray[Any]:
    """Return the upright, opaque picture as (height, width, 1 or 3 channels), at the file's own depth."""
    Image.init()
    try:
        if not path.is_file():
            raise ValueError("it is missing, or not a regular file")
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as file:
            if file.width * file.height > MAX_PIXELS or max(file.size) > MAX_ASPECT * min(file.size):
                raise ValueError(
                    f"{file.width}x{file.height} is over the limit of {MAX_PIXELS // 10**6} megapixels and "
                    f"sides of {MAX_ASPECT} to 1"
                )
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # Converting these would clip them at 255.
            return np.asarray(image)[..., None]
        if image.has_transparency_data:
            return remove_alpha(np.asarray(image.convert("RGBA")))
        return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))
    except UnidentifiedImageError as error:
        raise _unreadable(path, "it is empty, damaged or in a format that Pillow cannot read") from error
    except Exception as error:  # A damaged file fails anywhere in Pillow's decoders.
        raise _unreadable(path, error) from error


def _unreadable(path: Path, reason: object) -> InputError:
    return InputError(
        f"Cannot read the image {printable(str(path))}: {str(reason).rstrip('.')}. Remove it, or save it "
        "again as an ordinary PNG or JPEG."
    )
