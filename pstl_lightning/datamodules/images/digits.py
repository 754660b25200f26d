"""The quickstart's two digit sets, which need no download."""

from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.pixels import to_uint8
from pstl_lightning.datamodules.images.public import DIGITS
from pstl_lightning.datamodules.images.sets import ArrayPictures, ImageSet

# All ship with matplotlib.
FONTS = (
    "DejaVuSans",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSerif",
    "DejaVuSerif-Italic",
    "STIXGeneral",
    "STIXGeneralItalic",
    "cmr10",
    "cmss10",
    "cmtt10",
)
VARIANTS = 10
SIZE = 16


class FontDigitsDataModule(ImageDataModule):
    """1,000 synthetic digits of 16x16, drawn from ten fonts in varied weights, slants and widths.

    Example::

        FontDigitsDataModule(split="enough")
    """

    may_hold_duplicates = False

    def read(self) -> tuple[ImageSet, None]:
        images = _font_digits()
        pictures = ArrayPictures(np.stack(images)[..., None], "font digits")
        return ImageSet(pictures.origin, pictures, np.arange(len(images)) % len(DIGITS), DIGITS), None


class HandwrittenDigitsDataModule(ImageDataModule):
    """scikit-learn's 1,797 handwritten digits of 8x8 (Alpaydin and Kaynak, from the UCI repository).

    Example::

        HandwrittenDigitsDataModule(train_size=100)
    """

    may_hold_duplicates = False

    def read(self) -> tuple[ImageSet, None]:
        from sklearn.datasets import load_digits

        data = load_digits()
        pictures = ArrayPictures(to_uint8(data.images, 0, 16)[..., None], "handwritten digits")
        return ImageSet(pictures.origin, pictures, data.target.astype(np.int64), DIGITS), None


@cache
def _font_digits() -> list[NDArray[np.uint8]]:
    generator, folder = np.random.default_rng(0), Path(get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(folder / f"{name}.ttf", 40) for name in FONTS]
    return [_draw(digit, font, generator) for font in fonts for _ in range(VARIANTS) for digit in DIGITS]


def _draw(digit: str, font: ImageFont.FreeTypeFont, generator: np.random.Generator) -> NDArray[np.uint8]:
    canvas = Image.new("L", (64, 64))
    weight = int(generator.integers(0, 3))
    ImageDraw.Draw(canvas).text((32, 32), digit, 255, font, anchor="mm", stroke_width=weight)
    canvas = canvas.rotate(generator.uniform(-12, 12), Image.Resampling.BILINEAR)
    left, top, right, bottom = canvas.getbbox() or (0, 0, 64, 64)
    half = max((bottom - top) * generator.uniform(0.42, 0.56), (right - left) / 2)
    box = ((left + right) / 2 - half, top, (left + right) / 2 + half, bottom)
    return np.asarray(canvas.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box))
