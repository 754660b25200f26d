"""Decode image files of any common format, mode and orientation."""

import copy
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from pstl_lightning.datamodules.images.duplicates import Sketches, sketch
from pstl_lightning.datamodules.images.pixels import (
    BYTES,
    FULL_RANGES,
    Levels,
    Ranges,
    depth,
    extremes,
    remove_alpha,
    to_uint8,
    usual_range,
    widest,
)
from pstl_lightning.datamodules.images.sets import digest
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.errors import InputError, cause_of, enough_memory
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.threads import in_threads

# Naming the formats keeps a mislabelled file from decoders that start other programs, as EPS does.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
READABLE = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .jp2 .avif"
# Pictures all the same: skipping them as stray files would silently shrink a class.
UNREADABLE = ".heic .heif .jxl .dcm .dng .cr2 .cr3 .nef .arw"
SUFFIXES = frozenset(READABLE.split() + UNREADABLE.split())
MAX_PIXELS = 120_000_000
MAX_ASPECT = 100
CACHE_BYTES = 2**30
_MOST_THREADS = 8
_MOST_JOBS = 256


class FilePictures:
    """Image files, each decoded once to check it. Up to 1 GiB of them is kept at the network's size.

    Files of one depth share their black and white, so that a dark picture stays dark. A file of several
    frames is refused, unless ``first_frame`` is set. Pictures that will not be split need not be
    ``compared``, and then have no digests, sketches or cache.
    """

    def __init__(self, paths: Sequence[Path], first_frame: bool = False, compared: bool = True) -> None:
        self.paths = list(paths)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS applies instead.
            found, marks = zip(
                *_each(lambda path: _scan(path, first_frame, compared), self.paths), strict=True
            )
        if compared:
            self.digests = np.array([mark[0] for mark in marks], dtype=np.int64)
            self.sketches = np.concatenate([mark[1] for mark in marks])
        self.extremes = widest(found)
        self._ranges: Ranges = {kind: usual_range(kind, it) or it for kind, it in self.extremes.items()}
        self._cache: dict[tuple[Any, ...], NDArray[np.uint8]] = {}
        self._room = CACHE_BYTES if compared else 0

    def __len__(self) -> int:
        return len(self.paths)

    def within(self, ranges: Ranges) -> "FilePictures":
        other = copy.copy(self)
        other._ranges = ranges
        return self if other._ranges == self._ranges else other

    def name(self, index: int) -> str:
        return printable(str(self.paths[index]))

    def read(self, indices: Indices, preprocessing: Preprocessing) -> Tensor:
        keys = [(index, preprocessing, *self._ranges.values()) for index in indices.tolist()]
        missing = [key for key in keys if key not in self._cache]
        fresh = dict(zip(missing, _each(lambda key: self._fitted(*key[:2]), missing), strict=True))
        for key, image in fresh.items():
            if len(self._cache) * image.nbytes < self._room:
                self._cache[key] = image
        images = np.stack([fresh[key] if key in fresh else self._cache[key] for key in keys])
        return torch.from_numpy(images).permute(0, 3, 1, 2)

    def _fitted(self, index: int, preprocessing: Preprocessing) -> NDArray[np.uint8]:
        pixels = _decode(self.paths[index], first_frame=True)
        pixels = to_uint8(pixels, *self._ranges[depth(pixels)])
        whole = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return np.asarray(preprocessing.fit(whole).convert("RGB"))


def _each(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Pillow decodes and resizes without the GIL."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    # A job for each file would give the garbage collector ever more to look through.
    size = 1 + len(items) // _MOST_JOBS
    jobs = [items[at : at + size] for at in range(0, len(items), size)]
    return [result for done in in_threads(lambda job: list(map(work, job)), jobs, threads) for result in done]


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _scan(
    path: Path, first_frame: bool, compared: bool
) -> tuple[tuple[str, Levels], tuple[int, Sketches] | None]:
    with enough_memory(f"the image {printable(str(path))}"):
        pixels = _decode(path, first_frame)
        kind = depth(pixels)
        try:
            values = FULL_RANGES[BYTES] if kind == BYTES else extremes(pixels)
        except ValueError as error:
            raise _unreadable(path, cause_of(error)) from error
        if not compared:
            return (kind, values), None
        image = to_uint8(pixels, *usual_range(kind, values) or (values[0], values[1] + 1e-6))
        return (kind, values), (digest(image), sketch(image[None]))


def _decode(path: Path, first_frame: bool) -> NDArray[Any]:
    """Return the upright, opaque picture as (height, width, 1 or 3 channels), at the file's own depth."""
    try:
        with enough_memory(f"the image {printable(str(path))}"):
            image = _open(path, first_frame)
            if image.mode.startswith(("I", "F")):  # Converting these would clip them at 255.
                return np.asarray(image)[..., None]
            if image.has_transparency_data:
                return remove_alpha(np.asarray(image.convert("RGBA")))
            return np.atleast_3d(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise _unreadable(path, "it is empty, damaged or in a format that Pillow cannot read") from error
    except Exception as error:  # A damaged file fails anywhere in Pillow's decoders.
        raise _unreadable(path, cause_of(error)) from error


def _open(path: Path, first_frame: bool) -> Image.Image:
    if not path.is_file():
        raise ValueError("it is missing, or not a regular file")
    Image.init()
    with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as file:
        if file.width * file.height > MAX_PIXELS or max(file.size) > MAX_ASPECT * min(file.size):
            raise ValueError(
                f"{file.width}x{file.height} is over the limit of {MAX_PIXELS // 10**6} megapixels and "
                f"sides of {MAX_ASPECT} to 1"
            )
        image, area = ImageOps.exif_transpose(file), file.width * file.height
        # A phone's JPEG carries a depth or gain map, and a TIFF may carry smaller previews.
        if not first_frame and file.format != "MPO" and getattr(file, "n_frames", 1) > 1:
            frames = sum(2 * frame.width * frame.height > area for frame in ImageSequence.Iterator(file))
            if frames > 1:
                raise InputError(
                    f"{printable(str(path))} has {frames} frames. Save the ones that you want as files of "
                    "their own, or set first_frame to true to read only the first."
                )
        # Pillow widens 16-bit PGM files.
        return image.convert("I;16") if image.mode == "I" and file.format != "TIFF" else image


def _unreadable(path: Path, reason: str) -> InputError:
    return InputError(
        f"Cannot read the image {printable(str(path))}: {reason.rstrip('.')}. Remove it, or save it "
        "again as an ordinary PNG or JPEG."
    )
