"""Images in ``.npz`` files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.sets import ArrayPictures, ImageSet
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.tables.names import id_key, match
from pstl_lightning.errors import InputError, cause_of, enough_memory, listed
from pstl_lightning.files import find_data

MAX_BYTES = 8 * 2**30
KEYS = ("images", "labels", "classes")


class ArrayDataModule(ImageDataModule):
    """Images from ``.npz`` files with the keys ``images``, ``labels`` and, to name the labels, ``classes``.

    Example::

        ArrayDataModule(train="train.npz", test="test.npz", split="enough")

    Args:
        train: File of training images. A relative path may also lie under ``PSTL_DATA``.
        test: File of test images. Without it, the images that training leaves over are held out.
        predict: File of images for ``predict``; it needs no labels. Default: the held-out images.
        group: Key of an array with each image's patient or object. A group stays on one side of a split.
    """

    def __init__(
        self,
        train: str | Path | None = None,
        test: str | Path | None = None,
        predict: str | Path | None = None,
        group: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.train_file, self.test_file, self.predict_file = train, test, predict
        self.group = group

    def read(self) -> tuple[ImageSet, ImageSet | None]:
        if self.train_file is None:
            raise InputError("ArrayDataModule needs train: an .npz file with images and labels.")
        test = None if self.test_file is None else find_data(self.test_file, "test")
        return read_npz_pair(find_data(self.train_file, "train"), test, self.group, self.wants_numbers)

    def read_unlabelled(self) -> ImageSet | None:
        if self.predict_file is None:
            return None
        path = find_data(self.predict_file, "predict")
        return ImageSet.unlabelled(str(path), _pictures(path, _open(path)["images"]))


def read_npz_pair(
    train: Path, test: Path | None, group: str | None = None, numbers: bool = False
) -> tuple[ImageSet, ImageSet | None]:
    """Read both files. If only one names its classes, the names hold for the other too."""
    files = [(path, _open(path, group)) for path in (train, test) if path is not None]
    names = next((arrays["classes"] for _, arrays in files if "classes" in arrays), None)
    sets, pictures = [], None
    for path, arrays in files:
        pictures = _pictures(path, arrays["images"], like=pictures)
        count = len(pictures.pixels)
        if "labels" not in arrays:
            raise InputError(f"{path} has no array 'labels'. Save one label per image under that key.")
        given = arrays["labels"], arrays.get("classes", names)
        if numbers or _has_several(arrays["labels"]):
            labels, classes = _columns(path, *given, count, numbers)
        else:
            labels, classes = _labels(path, *given, count)
        if group is not None and (group not in arrays or arrays[group].size != count):
            raise InputError(f"group: {path} has no array {group!r} of {count} values. Save one per image.")
        groups = () if group is None else tuple(map(id_key, _text(path, arrays[group].ravel())))
        sets.append(ImageSet(str(path), pictures, labels, classes, groups))
    return sets[0], None if test is None else sets[1]


def _open(path: Path, group: str | None = None) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_BYTES:
            raise InputError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30}. Save "
                "fewer or smaller images, or use ImageFolderDataModule."
            )
        with enough_memory(path), np.load(path, allow_pickle=False) as file:
            if "images" not in file:
                raise InputError(
                    f"{path} has no array 'images', only {listed(file)}. Save it with "
                    "numpy.savez(path, images=..., labels=..., classes=...)."
                )
            arrays = {key: file[key] for key in KEYS if key in file}
            if group is not None and (at := match([group], file.files)[0]) is not None:
                arrays[group] = file[file.files[at]]
            return arrays
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are not loaded because they can run code. Save names "
                "with .astype(str), and images as one array of one size."
            ) from error
        raise InputError(
            f"{path} is not a readable .npz file ({cause_of(error)}). Save it with numpy.savez."
        ) from error


def _pictures(path: Path, images: NDArray[Any], like: ArrayPictures | None = None) -> ArrayPictures:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] <= 4 < shape[3]:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] > 4 or not images.size or images.dtype.kind not in "buif":
        raise InputError(
            f"{path}: images has shape {shape} and type {images.dtype}. Save numbers of shape (images, "
            "height, width), with 1 to 4 channels as a second or last axis if there are any."
        )
    with enough_memory(path):
        try:
            return ArrayPictures(images, path.name, like)
        except ValueError as error:
            raise InputError(f"{path}: {error}. Save the images as uint8, or as floats in 0..1.") from error


def _has_several(labels: NDArray[Any]) -> bool:
    is_table = labels.ndim == 2 and min(labels.shape) > 1 and labels.dtype.kind in "buif"
    return is_table and bool(np.isin(labels, (0, 1)).all()) and not _one_hot(labels)


def _columns(
    path: Path, labels: NDArray[Any], names: NDArray[Any] | None, count: int, numbers: bool
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return several labels an image, or else its numbers, and their names."""
    if (
        labels.dtype.kind not in "buif"
        or labels.shape[:1] != (count,)
        or labels.ndim > 2
        or np.isinf(labels).any()
    ):
        raise InputError(
            f"{path}: labels is no row of finite numbers for each of {count} images. Save those."
        )
    labels = labels.reshape(count, -1)
    width = labels.shape[1]
    classes = _names(path, names) or (("label",) if width == 1 else tuple(map(str, range(width))))
    if len(classes) != width:
        raise InputError(
            f"{path}: labels has {width} column(s), and classes {len(classes)} names. Name each column."
        )
    if np.isnan(labels).all(1).any():
        raise InputError(f"{path}: some images have no number at all. Save those under predict instead.")
    return labels.astype(np.float64 if numbers else bool), classes


def _names(path: Path, names: NDArray[Any] | None) -> tuple[str, ...] | None:
    classes = None if names is None else tuple(_text(path, names.ravel()))
    if classes is not None and len(set(classes)) < len(classes):
        twice = next(name for name in classes if classes.count(name) > 1)
        raise InputError(f"{path}: classes names {twice!r} twice. Give each class its own name.")
    return classes


def _labels(
    path: Path, labels: NDArray[Any], names: NDArray[Any] | None, count: int
) -> tuple[Indices, tuple[str, ...]]:
    if labels.ndim == 2 and labels.size == count:
        labels = labels.ravel()
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and _one_hot(labels):
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(f"{path}: labels has shape {labels.shape} for {count} images. Save one label each.")
    classes = _names(path, names)

    if labels.dtype.kind in "US":
        texts = _text(path, labels)
        classes = classes or tuple(sorted(set(texts)))
        index = {name: label for label, name in enumerate(classes)}
        if unknown := set(texts) - set(index):
            raise InputError(f"{path}: the label {min(unknown)!r} is not in classes. Add or correct it.")
        return np.array([index[text] for text in texts], dtype=np.int64), classes
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels == np.floor(labels))).all():
        raise InputError(
            f"{path}: some labels are missing or fractional. Save whole numbers or names, "
            "or give ImageRegressor as the model."
        )
    values, inverse = np.unique(labels.astype(np.int64), return_inverse=True)
    if classes is None:
        return inverse, tuple(map(str, values))
    if values[0] >= 0 and values[-1] < len(classes):
        return values[inverse], classes
    if set(map(str, values)) <= set(classes):  # classes lists the labels' own values.
        return np.array([classes.index(str(value)) for value in values], dtype=np.int64)[inverse], classes
    raise InputError(
        f"{path}: labels run from {values[0]} to {values[-1]}, but classes has {len(classes)} names. "
        f"Number the labels from 0 to {len(classes) - 1}."
    )


def _one_hot(labels: NDArray[Any]) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _text(path: Path, values: NDArray[Any]) -> list[str]:
    try:
        return [(it.decode() if isinstance(it, bytes) else str(it)).strip() for it in values.tolist()]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: the name {error.object[:40]!r} is not UTF-8. Save names as text, not as bytes: "
            "numpy.char.decode(names, 'cp1252') does so for those from Windows."
        ) from error
