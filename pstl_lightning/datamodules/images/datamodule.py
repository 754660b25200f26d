"""What every image DataModule shares: the split, its state and the loaders."""

import hashlib
import logging
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.datamodules.images.augmentation import Augmentation
from pstl_lightning.datamodules.images.dataset import ImageDataset, ImageSample
from pstl_lightning.datamodules.images.groups import number_groups, without_repeats
from pstl_lightning.datamodules.images.pixels import BYTES, FULL_RANGES, Ranges, choose_ranges
from pstl_lightning.datamodules.images.sets import ImageSet, Indices, share_classes
from pstl_lightning.datamodules.samplers import EvaluationSampler, TrainingSampler
from pstl_lightning.datamodules.splits.by_class import split_by_class
from pstl_lightning.datamodules.splits.samples import ClassifiedSamples, Mask, Split
from pstl_lightning.datamodules.splits.sizes import SplitSizes
from pstl_lightning.errors import InputError, listed, require_at_least, require_between
from pstl_lightning.loop import coming_epoch
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.seeding import run_seed

log = logging.getLogger(__name__)

LABELLED = ("train", "val")
EVALUATION_PIXELS = 2**17
_UNCHOSEN = Preprocessing()


@runtime_checkable
class ImageNetwork(Protocol):
    """A module that says how it reads images, and holds the hashes of those that it has learnt from."""

    preprocessing: Preprocessing
    pixel_ranges: Ranges
    trained_on: Indices


class _Groups(NamedTuple):
    """A number for each image, which those that must share a role share."""

    pool: Indices
    tested: Indices


class ImageDataModule(TransferDataModule, ABC):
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
    may_hold_duplicates = True
    """False if each image is known to have been drawn or scanned by itself."""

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
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        require_between(0, 3, augment=augment)
        if pixel_range is not None and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
            raise InputError(f"pixel_range: give black and then a higher white, not {list(pixel_range)}.")
        self.pixel_range = pixel_range and (float(pixel_range[0]), float(pixel_range[1]))
        self.pixel_ranges: Ranges = {}
        self.sizes = SplitSizes(split, train_size, test_size, val_split)
        self.batch_size = batch_size
        self.num_workers = num_workers
        flip = self.photographs and bool(augment) if flip is None else flip
        self.augmentation = Augmentation(float(augment), flip) if augment or flip else None
        self.preprocessing = _UNCHOSEN
        self.seed = run_seed()
        self._target: ImageDataModule | None = None
        self._saved: dict[str, Any] = {}
        self._seen: Indices = np.empty(0, np.int64)

    @abstractmethod
    def read(self) -> tuple[ImageSet, ImageSet | None]:
        """Return the training images, and the test images if they are a set of their own."""

    def read_unlabelled(self) -> ImageSet | None:
        """Return the images for ``predict``, or None for the held-out ones."""
        return None

    def pair_with(self, source: LightningDataModule) -> None:
        """Keep every picture that this target validates or tests on out of the source's training."""
        if isinstance(source, ImageDataModule) and source is not self:
            source._target = self
            vars(source).pop("indices", None)

    def prepare_data(self) -> None:
        if self._target is not None:
            self._target.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        if stage != "predict" or self._unlabelled is None:
            _ = self.indices

    @property
    def classes(self) -> list[str]:
        """Class names, in the order of the labels."""
        return list(self._pool.classes)

    @cached_property
    def training_ranges(self) -> Ranges:
        """Black and white for each depth of the training images. A network that learns from them keeps it."""
        pool = self._pool
        ranges = choose_ranges(pool.pictures.extremes, {}, self.pixel_range, pool.origin)
        if self._has_test_set:
            choose_ranges(self._tested.pictures.extremes, ranges, self.pixel_range, self._tested.origin)
        for kind, (black, white) in ranges.items():
            if (kind, (black, white)) != (BYTES, FULL_RANGES[BYTES]):
                log.info(f"{pool.origin}: in {kind} images, {black:g} is black and {white:g} is white.")
        return ranges

    @cached_property
    def indices(self) -> Split:
        """The split: a loaded checkpoint's if it was made on the same images, else drawn from the seed."""
        if self._saved.get("fingerprint") == self._fingerprint:
            split = Split(*(self._saved[part].long().numpy() for part in Split._fields))
        else:
            usable = self._usable()
            split = self._with_saved_roles(self._draw(usable), usable)
        return self._unseen(split, self._seen)

    def _usable(self) -> Indices:
        """Return each picture of the pool once, but for those that a test set or the target holds out."""
        held_out = [self._tested.pictures.digests if self._has_test_set else np.empty(0, np.int64)]
        if self._target is not None:
            held_out.append(self._target.digests("val", "full_test"))
        return without_repeats(self._pool.pictures.digests, np.concatenate(held_out))

    def _draw(self, usable: Indices) -> Split:
        pool = ClassifiedSamples(self._pool.origin, "images", self._groups.pool, self._pool.labels)
        test = None
        if self._has_test_set:
            test = ClassifiedSamples(self._tested.origin, "images", self._groups.tested, self._tested.labels)
        split = split_by_class(self.sizes, pool, test, usable, self._barred(), self.seed)
        if len(usable) < len(pool):
            log.warning(f"{pool.origin}: left out {len(pool) - len(usable)} repeated or held-out images.")
        return split

    def _with_saved_roles(self, split: Split, usable: Indices) -> Split:
        """If the images have changed since a checkpoint, let those that remain keep their roles."""
        if not self._saved:
            return split
        roles = [self._saved[f"{part}_digests"].numpy() for part in LABELLED]
        train, val = (np.flatnonzero(np.isin(self._pool.pictures.digests, role)) for role in roles)
        if not (len(train) and len(val)):
            return split
        return Split(train, val, split.test, split.full_test if self._has_test_set else usable)

    def _barred(self) -> Mask:
        """Mark the pool's images in the group of a test image, or of one that the target holds out."""
        barred = np.zeros(len(self._pool), bool)
        if self._has_test_set:
            barred |= np.isin(self._groups.pool, self._groups.tested)
        if (target := self._target) is not None:
            find_duplicates = self.may_hold_duplicates or target.may_hold_duplicates
            numbers = number_groups([*self._sets, *target._sets], find_duplicates)
            theirs = _Groups(numbers[len(self._sets)], numbers[-1])
            held_out = [theirs.pool[target.indices.val], theirs.tested[target.indices.full_test]]
            barred |= np.isin(numbers[0], np.concatenate(held_out))
        return barred

    def digests(self, *parts: str) -> Indices:
        """Return the hashes of the pictures in these parts of the split."""
        sets = {"train": self._pool, "val": self._pool, "full_test": self._tested}
        return np.concatenate([sets[part].pictures.digests[getattr(self.indices, part)] for part in parts])

    def never_test_on(self, digests: Indices) -> None:
        """Drop from the test sets the pictures that a network has learnt from, and their groups."""
        self._seen = np.union1d(self._seen, digests)
        if "indices" in vars(self):
            self.indices = self._unseen(self.indices, self._seen)

    def _unseen(self, split: Split, seen: Indices) -> Split:
        digests = np.concatenate([self._pool.pictures.digests, self._tested.pictures.digests])
        seen_groups = np.concatenate(self._groups)[np.isin(digests, seen)]
        fresh = ~np.isin(self._groups.tested, seen_groups)
        origin = self._tested.origin
        test, full_test = (part[fresh[part]] for part in (split.test, split.full_test))
        if (len(test), len(full_test)) == (len(split.test), len(split.full_test)):
            return split
        if not len(full_test):
            raise InputError(f"{origin}: the weights were trained on every test image. Give other images.")
        log.warning(f"{origin}: testing on the {len(full_test)} images that the weights were not trained on.")
        return split._replace(test=test if len(test) else full_test, full_test=full_test)

    def fingerprint(self) -> str:
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        parts = {part: torch.from_numpy(indices).int() for part, indices in self.indices._asdict().items()}
        seen = {f"{part}_digests": torch.from_numpy(self.digests(part)) for part in LABELLED}
        return {"seed": self.seed, "fingerprint": self._fingerprint, **parts, **seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = {key: it.cpu() if torch.is_tensor(it) else it for key, it in state_dict.items()}
        self.seed = state_dict["seed"]
        vars(self).pop("indices", None)
        self.never_test_on(np.concatenate([self._saved[f"{part}_digests"].numpy() for part in LABELLED]))

    def train_dataloader(self) -> DataLoader[ImageSample]:
        images = ImageDataset(
            self._in_range(self._pool),
            self.indices.train,
            self._network.preprocessing,
            self.augmentation,
            self.seed,
            sample_groups=self._groups.pool[self.indices.train].tolist(),
        )
        sampler = TrainingSampler(images)
        if self.trainer is not None:
            # After a resume, Lightning starts the workers before it tells the sampler the epoch.
            sampler.set_epoch(coming_epoch(self.trainer))
        batch_size = self.batch_size or (32 if len(images) <= 5000 else 128)
        # BatchNorm cannot train on a last batch of one image.
        lone = len(sampler) > batch_size and len(sampler) % batch_size == 1
        return DataLoader(
            images, batch_size=batch_size, sampler=sampler, num_workers=self.num_workers, drop_last=lone
        )

    def val_dataloader(self) -> DataLoader[ImageSample]:
        return self._evaluation_loader(self._pool, self.indices.val)

    def test_dataloader(self) -> DataLoader[ImageSample]:
        return self._evaluation_loader(self._tested, self._held_out.test)

    def full_test_dataloader(self) -> DataLoader[ImageSample]:
        """Return all held-out images: forty cannot separate two methods."""
        return self._evaluation_loader(self._tested, self._held_out.full_test)

    def predict_dataloader(self) -> DataLoader[ImageSample]:
        """Return ``(images, names)`` of the unlabelled images, or else of all held-out ones."""
        if self._unlabelled is None:
            return self._evaluation_loader(self._tested, self._held_out.full_test, named=True)
        return self._evaluation_loader(self._unlabelled, np.arange(len(self._unlabelled)), named=True)

    def _evaluation_loader(
        self, images: ImageSet, indices: Indices, named: bool = False
    ) -> DataLoader[ImageSample]:
        dataset = ImageDataset(self._in_range(images), indices, self._network.preprocessing, named=named)
        batch_size = max(self.batch_size or 32, EVALUATION_PIXELS // math.prod(dataset.preprocessing.shape))
        sampler = EvaluationSampler(len(dataset))
        return DataLoader(dataset, batch_size=batch_size, sampler=sampler, num_workers=self.num_workers)

    def _in_range(self, images: ImageSet) -> ImageSet:
        """Return ``images`` with the black and white that the network was trained with."""
        found = images.pictures.extremes
        trained = self._network.pixel_ranges
        if not trained and (found.keys() != {BYTES} or found[BYTES][1] <= 1):
            trained = self._ranges_for_bare_weights(images)
        pictures = images.pictures.within(choose_ranges(found, trained, self.pixel_range, images.origin))
        return images if pictures is images.pictures else replace(images, pictures=pictures)

    def _ranges_for_bare_weights(self, images: ImageSet) -> Ranges:
        try:
            _ = self._sets
        except InputError:  # predict needs no training images.
            if self.pixel_range is None and images.pictures.extremes.keys() != {BYTES}:
                raise InputError(
                    f"{images.origin}: the weights do not say which values are black and white. Give those "
                    "as pixel_range, or give the training images too."
                ) from None
            return {}
        return self.training_ranges

    @property
    def _network(self) -> "ImageNetwork | ImageDataModule":
        """The running Trainer's module, else whatever ``adapt_to`` chose, else the last Trainer's module."""
        module = self._running_module
        if module is None and self.trainer is not None and self.preprocessing is _UNCHOSEN:
            module = self.trainer.lightning_module
        return module if isinstance(module, ImageNetwork) else self

    @property
    def _held_out(self) -> Split:
        network = self._network
        if isinstance(network, ImageNetwork):
            return self._unseen(self.indices, network.trained_on)
        return self.indices

    @cached_property
    def _sets(self) -> tuple[ImageSet, ...]:
        """The pool, and then the test set if that is one of its own."""
        train, test = self.read()
        counts = zip(train.classes, np.bincount(train.labels, minlength=len(train.classes)), strict=True)
        size = f"{len(train):,} images" + ("" if test is None else f", and {len(test):,} to test on")
        log.info(f"{train.origin}: {size}. Classes: {listed(f'{name} ({n})' for name, n in counts)}.")
        return (train,) if test is None else share_classes(train, test)

    @property
    def _pool(self) -> ImageSet:
        """The images that training and validation are drawn from."""
        return self._sets[0]

    @property
    def _tested(self) -> ImageSet:
        """The images that the test is drawn from."""
        return self._sets[-1]

    @property
    def _has_test_set(self) -> bool:
        return len(self._sets) > 1

    @cached_property
    def _groups(self) -> _Groups:
        numbers = number_groups(self._sets, self.may_hold_duplicates)
        return _Groups(pool=numbers[0], tested=numbers[-1])

    @cached_property
    def _unlabelled(self) -> ImageSet | None:
        return self.read_unlabelled()

    @cached_property
    def _fingerprint(self) -> str:
        parts = [part for images in self._sets for part in (images.pictures.digests, images.labels)]
        return hashlib.sha256(np.concatenate(parts).data).hexdigest()
