"""How an image must be prepared for a network."""

from dataclasses import dataclass
from typing import TypeVar, cast

from PIL.Image import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

Picture = TypeVar("Picture", Image, Tensor)


@dataclass(frozen=True)
class Preprocessing:
    """The DataModule applies the geometry, and the module ``mean`` and ``std``. The defaults are CifarNet's.

    Args:
        size: Width that the network reads, and its height unless ``height`` is given.
        resize: Length to resize to, before the centre is cropped to ``size``.
        keep_aspect: Whether the image keeps its proportions and covers ``resize``, or is squashed to it.
        interpolation: ``bilinear`` or ``bicubic``.
        mean: Subtracted from each channel's values in 0..1.
        std: What each channel is then divided by.
        height: Height that the network reads, if it is not square.
        resize_height: What ``resize`` is for that height.
        pad: Fit the whole image inside ``resize``, and fill the rest with ``mean``: timm's ``border``.
    """

    size: int = 32
    resize: int = 32
    keep_aspect: bool = False
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    height: int | None = None
    resize_height: int | None = None
    pad: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that the network reads."""
        return self.height or self.size, self.size

    def fit(self, images: Picture) -> Picture:
        """Resize and crop a PIL image or a (..., channels, height, width) uint8 tensor."""
        shape = [self.resize_height or self.resize, self.resize]
        if self.pad or (self.keep_aspect and self.height):
            sides = transforms.get_size(images)
            ratio = (max if self.pad else min)(side / goal for side, goal in zip(sides, shape, strict=True))
            shape = [max(round(side / ratio), 1) for side in sides]
        elif self.keep_aspect:
            shape = [self.resize]
        resized = transforms.resize(images, shape, InterpolationMode(self.interpolation), antialias=True)
        if self.pad:
            down, across = (max(goal - side, 0) for goal, side in zip(self.shape, shape, strict=True))
            margins = [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]
            fill = [round(255 * value) for value in self.mean]
            resized = transforms.pad(transforms.grayscale_to_rgb(resized), margins, fill)
        return cast(Picture, transforms.center_crop(resized, list(self.shape)))
