"""One part of a split as a torch data set, resized and augmented a batch at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pstl_lightning.datamodules.images.augmentation import DRAWS, Augmentation
from pstl_lightning.datamodules.images.sets import Pictures
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.dataset import SplitDataset
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.seeding import derive_seed


class ImageDataset(SplitDataset[Pictures]):
    """Its inputs are (3, height, width) images in 0..1.

    A sample depends only on the seed, its index and the augmentation chosen with ``set_epoch``: not on its
    batch, worker or rank.
    """

    def __init__(
        self,
        samples: SampleSet[Pictures],
        indices: Indices,
        preprocessing: Preprocessing,
        augmentation: Augmentation | None = None,
    ) -> None:
        super().__init__(samples, indices)
        self.preprocessing = preprocessing
        self.augmentation = augmentation
        self._draws: Tensor | None = None

    def set_epoch(self, epoch: int) -> None:
        self._draws = None
        if epoch and self.augmentation is not None:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "augment", epoch))
            self._draws = 2 * torch.rand(len(self), DRAWS, generator=generator) - 1

    def inputs(self, positions: Sequence[int]) -> Sequence[Tensor]:
        positions = list(positions)
        pixels = self.samples.inputs.read(self.indices[positions], self.preprocessing).contiguous() / 255
        if self.augmentation is not None and self._draws is not None:
            pixels = self.augmentation(pixels, self._draws[positions])
        return pixels.expand(-1, 3, -1, -1).unbind()
