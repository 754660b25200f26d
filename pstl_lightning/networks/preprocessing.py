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
        size: Height and width that the network reads.
        resize: Length to resize to, before the centre is cropped to ``size``.
        keep_aspect: Whether ``resize`` is the length of the shorter side, or of both.
        interpolation: ``bilinear`` or ``bicubic``.
        mean: Subtracted from each channel's values in 0..1.
        std: What each channel is then divided by.
    """

    size: int = 32
    resize: int = 32
    keep_aspect: bool = False
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)

    def fit(self, images: Picture) -> Picture:
        """Resize and crop a PIL image or a (..., channels, height, width) tensor."""
        shape = [self.resize] if self.keep_aspect else [self.resize, self.resize]
        resized = transforms.resize(images, shape, InterpolationMode(self.interpolation), antialias=True)
        return cast(Picture, transforms.center_crop(resized, [self.size, self.size]))
