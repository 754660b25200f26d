"""List image files, and tell a split's role from the name of its folder or table."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pstl_lightning.datamodules.images.decoding import SUFFIXES
from pstl_lightning.errors import InputError

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
ROLES = {
    "train": "train|training|trainval",
    "test": "test|testing|holdout|heldout",
    "val": "val|valid|validation|dev|eval|evaluation",
}


class Listing(NamedTuple):
    """Image files with labels that index ``classes``, and their groups if a table has them."""

    origin: Path
    paths: list[Path]
    labels: list[int]
    classes: list[str]
    groups: tuple[str, ...] = ()


def role_of(name: str) -> str | None:
    """Return ``train``, ``test`` or ``val`` for a name such as ``seg_train``, ``TestSet`` or ``val2017``."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    patterns = {role: f"({stems})(set|data|images|imgs)?" for role, stems in ROLES.items()}
    return next((role for role, it in patterns.items() if any(re.fullmatch(it, word) for word in words)), None)


def images_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    real = folder.resolve()
    if real in above:  # A link back up the tree.
        return []
    deeper = [path for inner in entries(folder)[0] for path in images_under(inner, above | {real})]
    return images_in(folder) + deeper


def images_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder)[1] if path.suffix.lower() in SUFFIXES]


def entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the folders and the files, sorted, without hidden and system ones."""
    try:
        with os.scandir(folder) as scan:
            found = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    shown = [(name, is_dir) for name, is_dir in found if name[0] != "." and name not in SYSTEM_FOLDERS]
    return [folder / n for n, is_dir in shown if is_dir], [folder / n for n, is_dir in shown if not is_dir]
