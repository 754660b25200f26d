"""Bring pixel values of any depth to opaque uint8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unit floats, scikit-learn's digits, and 8, 10, 12, 14 and 16 bits.
WHITE_LEVELS = (1, 16, 255, 1023, 4095, 16383, 65535)


def value_range(pixels: NDArray[Any]) -> tuple[float, float]:
    """Return the values that stand for black and white; raise ValueError if they cannot be told."""
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixels are NaN or infinite")
    # Resampled floats overshoot their range a little.
    slack = 0.25 if pixels.dtype.kind == "f" else 0.0
    for white in WHITE_LEVELS:
        if high <= white * (1 + slack):
            if low >= -slack * white and (low >= 0 or white in (1, 255)):
                return 0.0, float(white)
            if white == 1 and low >= -1 - slack:
                return -1.0, 1.0
            break
    raise ValueError(f"its pixels run from {low:.4g} to {high:.4g}, so black and white cannot be told")


def to_uint8(pixels: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Map ``black``..``white`` to 0..255."""
    if (black, white) == (0, 255) and pixels.dtype == np.uint8:
        return pixels
    scaled = (pixels.astype(np.float32) - black) * np.float32(255 / (white - black))
    return np.asarray(scaled.round().clip(0, 255), dtype=np.uint8)


def remove_alpha(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Lay a (height, width, channels + alpha) image on white, or on black if it is itself white."""
    colour, alpha = image[..., :-1], image[..., -1:] / np.float32(255)
    shown = colour * alpha
    paper = 0 if shown.mean() > 224 * alpha.mean() else 255
    return np.asarray((shown + paper * (1 - alpha)).round(), dtype=np.uint8)
