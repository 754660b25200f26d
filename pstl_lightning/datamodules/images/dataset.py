"""One part of a split as a torch data set, resized and augmented a batch at a time."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pstl_lightning.datamodules.dataset import LabelledDataset
from pstl_lightning.datamodules.images.augmentation import DRAWS, Augmentation
from pstl_lightning.datamodules.images.sets import ImageSet, Indices
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.seeding import derive_seed

ImageSample = tuple[Tensor, Tensor | str]


class ImageDataset(LabelledDataset[ImageSample]):
    """Yield ``(image, label)``, or ``(image, name)`` if ``named``; images are (3, height, width) in 0..1.

    A sample depends only on the seed, its index and the augmentation chosen with ``set_epoch``: not on its
    batch, worker or rank.

    Training data has ``sample_groups``: a number per item, which the duplicates of a picture and the
    pictures of one ``group`` share.
    """

    def __init__(
        self,
        images: ImageSet,
        indices: Indices,
        preprocessing: Preprocessing,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        named: bool = False,
        sample_groups: Sequence[int] | None = None,
    ) -> None:
        self.images = images
        self.indices = indices
        self.preprocessing = preprocessing
        self.augmentation = augmentation
        self.seed = seed
        self.named = named
        self.sample_groups = sample_groups
        self.classes = list(images.classes)
        self._draws: Tensor | None = None

    @cached_property
    def sample_ids(self) -> Sequence[str]:
        """What ``predict`` calls each item."""
        return [self.images.pictures.name(index) for index in self.indices]

    @property
    def targets(self) -> Tensor:
        return torch.from_numpy(self.images.labels[self.indices])

    def same_samples(self, other: object) -> bool:
        return (
            isinstance(other, ImageDataset) and self.images is other.images and self.indices is other.indices
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the augmentation. Number 0 is the data as it is."""
        self._draws = None
        if epoch and self.augmentation is not None:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "augment", epoch))
            self._draws = 2 * torch.rand(len(self), DRAWS, generator=generator) - 1

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> ImageSample:
        return self.__getitems__([index])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[ImageSample]:
        positions = [int(position) for position in positions]
        chosen = self.indices[positions]
        pixels = self.images.pictures.read(chosen, self.preprocessing).contiguous() / 255
        if self.augmentation is not None and self._draws is not None:
            pixels = self.augmentation(pixels, self._draws[positions])
        pixels = pixels.expand(-1, 3, -1, -1)
        if self.named:
            return list(zip(pixels, map(self.images.pictures.name, chosen), strict=True))
        return list(zip(pixels, torch.from_numpy(self.images.labels[chosen]), strict=True))
