"""Labels from folders: tell a folder of classes from a folder of splits, and list each class's files."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pstl_lightning.datamodules.class_names import merge_classes
from pstl_lightning.datamodules.images.decoding import printable
from pstl_lightning.datamodules.images.listing import (
    Listing,
    entries,
    files_under,
    images_in,
    images_under,
    is_image,
    note_skipped,
)
from pstl_lightning.datamodules.labels.classes import says_unlabelled
from pstl_lightning.datamodules.labels.roles import role_of
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

PLAIN_NAMES = ("train", "training", "test", "testing", "val", "valid", "validation")
AS_CLASSES = "If they are classes, set class_folders to true."


class Folders(NamedTuple):
    """The folders of classes to train on, of which there may be none, and the other splits."""

    train: list[Path]
    test: Path | None = None
    unlabelled: Path | None = None


def find_splits(root: Path, test_dir: Path | None) -> Folders:
    """Tell a folder of classes, one of which may be trains or test tubes, from a folder of splits."""
    folders = _with_images(root, skip=test_dir)
    roles = {folder: role for folder in folders if (role := role_of(folder.name))}
    trains = [folder for folder, role in roles.items() if role == "train"]
    nested = [folder for folder in trains if _with_images(folder)]
    plain = {roles[folder] for folder in roles if folder.name.lower() in PLAIN_NAMES}
    only_splits = len(roles) == len(folders)
    mostly_splits = 2 * len(roles) > len(folders)
    if not (("train" in plain and len(plain) > 1) or (trains and only_splits) or (nested and mostly_splits)):
        _refuse_unnamed_splits(root, folders)
        return Folders([root] if len(folders) > 1 else [], None, None if folders else root)

    chosen = [_inner(it) for role in ("train", "test", "val") if (it := _one(root, roles, role))]
    train, *others = chosen
    labelled = [folder for folder in others if _with_images(folder)]
    unlabelled = next((folder for folder in others if folder not in labelled), None)
    if len(_with_images(train)) < 2:
        return Folders([], None, unlabelled)
    if unused := [it.name for it in folders if not any(split.is_relative_to(it) for split in chosen)]:
        log.warning(f"{root}: leaving out the folders {listed(unused)}, which lie beside the splits.")
    return Folders([train, *labelled[1:]], next(iter(labelled), None), unlabelled)


def list_classes(roots: Sequence[Path], skip: Path | None = None, any_name: bool = False) -> Listing:
    """List the class folders in ``roots``, but ``skip``. ``no_label`` is one only with ``any_name``."""
    paths: list[Path] = []
    labels: list[int] = []
    classes: list[str] = []
    for root in roots:
        folders = _with_images(root, skip)
        if not any_name and (unlabelled := unlabelled_in([root])):
            folders = [folder for folder in folders if not says_unlabelled(folder.name)]
            log.info(f"{root}: {len(unlabelled)} image(s) have no label, and are left for predict.")
        classes, places = merge_classes(classes, [printable(it.name) for it in folders])
        for label, images in zip(places, map(images_under, folders), strict=True):
            paths.extend(images)
            labels.extend([label] * len(images))
        note_skipped(root)
        if paths and (loose := len(images_in(root))):
            log.warning(f"{root}: ignoring {loose} image(s) that lie in no class folder.")
    if not paths:
        raise InputError(
            f"{roots[0]} has no class folders with images. Put each image in a folder named for its class, "
            f"such as {roots[0] / 'cat' / '1.jpg'}; unlabelled images go in predict_dir."
        )
    return Listing(roots[0], paths, np.array(labels, np.int64), classes)


def unlabelled_in(roots: Sequence[Path]) -> list[Path]:
    """Return the images that lie beside the classes, in folders such as CVAT's ``no_label``."""
    folders = (folder for root in roots for folder in entries(root)[0] if says_unlabelled(folder.name))
    return [path for folder in folders for path in images_under(folder)]


def _with_images(root: Path, skip: Path | None = None) -> list[Path]:
    folders = (folder for folder in entries(root)[0] if not (skip and folder.samefile(skip)))
    return [folder for folder in folders if any(map(is_image, files_under(folder)))]


def _one(root: Path, roles: dict[Path, str], role: str) -> Path | None:
    """Return the folder with this role. ``train`` wins over ``train_masks``."""
    named = [folder for folder in roles if roles[folder] == role]
    named = [folder for folder in named if folder.name.lower() in PLAIN_NAMES] or named
    named = [folder for folder in named if _with_images(folder)] or named[:1]
    if len(named) > 1:
        raise InputError(
            f"{root} has several {role} folders: {listed(it.name for it in named)}. Give the ones that you "
            f"want as data_dir and test_dir. {AS_CLASSES}"
        )
    return next(iter(named), None)


def _inner(split: Path) -> Path:
    """Archives unpack to ``seg_train/seg_train``."""
    inside = _with_images(split)
    return inside[0] if [it.name for it in inside] == [split.name] else split


def _refuse_unnamed_splits(root: Path, folders: Sequence[Path]) -> None:
    """Folders that hold the same subfolders may be splits or sites, with the classes inside them."""
    if len(folders) < 2 or any(map(images_in, folders)):
        return
    inside = [{inner.name.casefold() for inner in _with_images(folder)} for folder in folders]
    counts = Counter(name for names in inside for name in names)
    shared = sorted(name for name, count in counts.items() if 2 * count > len(folders))
    if len(shared) >= max(2, len(counts) / 2):
        raise InputError(
            f"{root}: the folders {listed(it.name for it in folders)} hold the same folders "
            f"({listed(shared)}), so either could be the classes. If the outer ones are splits, give them as "
            f"data_dir and test_dir. {AS_CLASSES}"
        )
