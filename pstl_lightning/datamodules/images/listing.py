"""List image files."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pstl_lightning.datamodules.images.decoding import SUFFIXES
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


class Listing(NamedTuple):
    """Image files with their ``labels`` and ``classes``, as a set of samples has them."""

    origin: Path
    paths: list[Path]
    labels: NDArray[Any]
    classes: list[str]


def images_under(folder: Path) -> list[Path]:
    return list(filter(is_image, files_under(folder)))


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real not in above:  # A link may lead back up the tree.
        folders, files = entries(folder)
        yield from files
        for inner in folders:
            yield from files_under(inner, above | {real})


def images_in(folder: Path) -> list[Path]:
    return list(filter(is_image, entries(folder)[1]))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def note_skipped(folder: Path) -> None:
    """Say which files under ``folder`` are not taken for images."""
    others = Counter(it.suffix.lower() or "no suffix" for it in files_under(folder) if not is_image(it))
    if others:
        log.info(
            f"{folder}: skipping files that are no images: {listed(f'{s} ({n})' for s, n in others.items())}."
        )


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the folders and the files, sorted, without hidden and system ones."""
    try:
        with os.scandir(folder) as scan:
            found = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    shown = [(name, is_dir) for name, is_dir in found if name[0] != "." and name not in SYSTEM_FOLDERS]
    return [folder / n for n, is_dir in shown if is_dir], [folder / n for n, is_dir in shown if not is_dir]
