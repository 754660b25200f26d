"""What every image DataModule shares: the network's size, the pixel range, augmentation and duplicates."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.images.augmentation import Augmentation
from pstl_lightning.datamodules.images.dataset import ImageDataset
from pstl_lightning.datamodules.images.duplicates import find_duplicates
from pstl_lightning.datamodules.images.pixels import BYTES, FULL_RANGES, Ranges, choose_ranges
from pstl_lightning.datamodules.images.sets import Pictures
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.datamodule import SupervisedDataModule
from pstl_lightning.datamodules.supervised.dataset import SplitDataset
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.errors import InputError, require_between
from pstl_lightning.networks.preprocessing import Preprocessing

log = logging.getLogger(__name__)

EVALUATION_PIXELS = 2**17
Images = SampleSet[Pictures]


@runtime_checkable
class ImageNetwork(Protocol):
    """A module that says how it reads images."""

    preprocessing: Preprocessing
    pixel_ranges: Ranges


class ImageDataModule(SupervisedDataModule[Pictures]):
    """Serve ``(images, labels)`` from a seeded, stratified split. A subclass implements ``read``.

    In a Trainer, the loaders have the module's image size, and never test on what it has learnt from.

    Example::

        class Scans(ImageDataModule):
            def read(self):
                return ImageSet("scans", ArrayPictures(pixels, "scans"), labels, ("sound", "cracked")), None

    Args:
        split: ``limited`` takes 400 images to train and 40 to test; ``enough`` takes them all.
        train_size: Number of labelled images, validation included, in place of the split's own.
        test_size: Number of test images in place of the split's own. ``test_full`` always uses them all.
        val_split: Share, or number, of the labelled images kept for validation.
        batch_size: Images in a training batch. Default: 32, or 128 when training on over 5,000.
        num_workers: Processes that prepare batches. They do not change any result.
        augment: Strength of the random rotation, shear, scaling and shift, up to 3; 0 or false turns it off.
        flip: Also mirror training images. Set it for photographs, never for digits or text. Default: only
            for CIFAR-10 and STL-10.
        pixel_range: The values of black and white in images that are not 8-bit; others are clipped. Default:
            the narrowest usual range that holds the training images, which the checkpoint keeps.
    """

    batch_kind = "images"
    photographs = False
    trains_on_lone_sample = False

    def __init__(
        self,
        split: Literal["limited", "enough"] = "limited",
        train_size: int | None = None,
        test_size: int | None = None,
        val_split: int | float = 0.1,
        batch_size: int | None = None,
        num_workers: int = 0,
        augment: bool | float = 1.0,
        flip: bool | None = None,
        pixel_range: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(split, train_size, test_size, val_split, batch_size, num_workers)
        require_between(0, 3, augment=augment)
        if pixel_range is not None and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
            raise InputError(f"pixel_range: give black and then a higher white, not {list(pixel_range)}.")
        self.pixel_range = pixel_range and (float(pixel_range[0]), float(pixel_range[1]))
        self.pixel_ranges: Ranges = {}
        flip = self.photographs and bool(augment) if flip is None else flip
        self.augmentation = Augmentation(float(augment), flip) if augment or flip else None
        self.preprocessing = Preprocessing()

    @cached_property
    def training_ranges(self) -> Ranges:
        """Black and white for each depth of the training images. A network that learns from them keeps it."""
        pool = self._pool
        ranges = choose_ranges(pool.inputs.extremes, {}, self.pixel_range, pool.origin)
        if self._has_test_set:
            choose_ranges(self._tested.inputs.extremes, ranges, self.pixel_range, self._tested.origin)
        for kind, (black, white) in ranges.items():
            if (kind, (black, white)) != (BYTES, FULL_RANGES[BYTES]):
                log.info(f"{pool.origin}: in {kind} images, {black:g} is black and {white:g} is white.")
        return ranges

    def _dataset(self, samples: Images, indices: Indices, training: bool) -> ImageDataset:
        augmentation = self.augmentation if training else None
        return ImageDataset(self._in_range(samples), indices, self._network.preprocessing, augmentation)

    def _evaluation_batch_size(self, dataset: SplitDataset[Pictures]) -> int:
        return max(self.batch_size or 32, EVALUATION_PIXELS // math.prod(self._network.preprocessing.shape))

    def _duplicates(self, sets: Sequence[Images]) -> Indices:
        """Return the pairs of pictures that are resized or recompressed from one original."""
        _, distinct = np.unique(np.concatenate([images.inputs.digests for images in sets]), return_index=True)
        classes = np.concatenate([_class_of_each(images) for images in sets])[distinct]
        _, labels, counts = np.unique(classes, return_inverse=True, return_counts=True)
        # What over half of a class looks like is no duplicate.
        most = np.maximum(counts[labels] // 2 - 1, 1)
        sketches = np.concatenate([images.inputs.sketches for images in sets])[distinct]
        return distinct[find_duplicates(sketches, most)]

    def _in_range(self, images: Images) -> Images:
        """Return ``images`` with the black and white that the network was trained with."""
        found = images.inputs.extremes
        trained = self._network.pixel_ranges
        if not trained and (found.keys() != {BYTES} or found[BYTES][1] <= 1):
            trained = self._ranges_for_bare_weights(images)
        pictures = images.inputs.within(choose_ranges(found, trained, self.pixel_range, images.origin))
        return images if pictures is images.inputs else replace(images, inputs=pictures)

    def _ranges_for_bare_weights(self, images: Images) -> Ranges:
        try:
            _ = self._sets
        except InputError:  # predict needs no training images.
            if self.pixel_range is None and images.inputs.extremes.keys() != {BYTES}:
                raise InputError(
                    f"{images.origin}: the weights do not say which values are black and white. Give those "
                    "as pixel_range, or give the training images too."
                ) from None
            return {}
        return self.training_ranges

    @property
    def _network(self) -> "ImageNetwork | ImageDataModule":
        """The module that is served, or else this DataModule, which has the default size and range."""
        return self._module if isinstance(self._module, ImageNetwork) else self


def _class_of_each(images: Images) -> NDArray[np.str_]:
    """Images with several labels, or with numbers, count as one class."""
    is_classified = images.kind == "multiclass"
    return np.array(images.classes)[images.labels] if is_classified else np.full(len(images), "")
