"""Bring pixel values of any depth to opaque uint8."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.errors import InputError

# Unit floats, scikit-learn's digits, and 8, 10, 12, 14 and 16 bits.
WHITE_LEVELS = (1, 16, 255, 1023, 4095, 16383, 65535)
BYTES, SHORTS, INTEGERS, FLOATS = "8-bit", "16-bit", "integer", "float"
FULL_RANGES = {BYTES: (0.0, 255.0), SHORTS: (0.0, 65535.0), INTEGERS: (0.0, 65535.0), FLOATS: (0.0, 1.0)}
OVERSHOOT = 0.25
"""Resampled floats pass their range by up to this share."""

Levels = tuple[float, float]
Ranges = Mapping[str, Levels]
"""The lowest and highest values, or those that stand for black and white, for each ``depth``."""


def depth(pixels: NDArray[Any]) -> str:
    """Name the kind of number. All images of one kind are read in one range."""
    if pixels.dtype.kind == "f":
        return FLOATS
    return BYTES if pixels.dtype in (np.uint8, np.bool_) else SHORTS if pixels.itemsize == 2 else INTEGERS


def extremes(pixels: NDArray[Any]) -> Levels:
    """Return the lowest and highest values; raise ValueError if they are not finite."""
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("some pixels are NaN or infinite")
    return low, high


def widest(found: Iterable[tuple[str, Levels]]) -> Ranges:
    """Return, for each depth, the range that holds all of its ranges."""
    ranges: dict[str, Levels] = {}
    for kind, (low, high) in found:
        lowest, highest = ranges.get(kind, (low, high))
        ranges[kind] = min(low, lowest), max(high, highest)
    return ranges


def usual_range(kind: str, values: Levels) -> Levels | None:
    """Return the narrowest of the usual ranges that holds ``values``, if one does."""
    if values[0] < 0 and not holds((0, 1), kind, values) and values[1] <= 1 + OVERSHOOT:
        return (-1.0, 1.0) if holds((-1, 1), kind, values) else None
    whites = (1, 255) if kind == BYTES else WHITE_LEVELS
    white = next((level for level in whites if holds((0, level), kind, (0, values[1]))), None)
    if white is None or not holds((0, white), kind, values) or (values[0] < 0 and white not in (1, 255)):
        return None
    return 0.0, float(white)


def holds(levels: Levels, kind: str, values: Levels) -> bool:
    slack = OVERSHOOT * levels[1] * (kind == FLOATS)
    return levels[0] - slack <= values[0] and values[1] <= levels[1] + slack


def choose_ranges(found: Ranges, trained: Ranges, given: Levels | None, origin: str) -> Ranges:
    """Return black and white for pixels with the extremes ``found``: the user's, training's, or their own.

    Once there is a training set, an image's companions can get it refused, but cannot change how it reads.
    """
    chosen = {}
    for kind, values in found.items():
        if given and kind != BYTES:
            levels: Levels | None = given
        else:
            levels = _as_in_training(kind, values, trained) if trained else usual_range(kind, values)
        if levels is None:
            were = ", ".join(f"{name} in {low:g}..{high:g}" for name, (low, high) in trained.items())
            cause = f"but the training images were {were}" if trained else "so black and white cannot be told"
            remedy = "" if kind == BYTES else "Give black and white as pixel_range, or "
            raise InputError(
                f"{origin}: its {kind} pixels run from {values[0]:.5g} to {values[1]:.5g}, {cause}. "
                + f"{remedy}save the images as {'those were' if trained else 'uint8'}.".capitalize()
            )
        chosen[kind] = levels
    return chosen


def _as_in_training(kind: str, values: Levels, trained: Ranges) -> Levels | None:
    own = usual_range(kind, values)
    alike = (BYTES,) if kind == BYTES else (kind, SHORTS, INTEGERS)
    levels = next((trained[other] for other in alike if other in trained), None)
    if levels is None:
        # Training had no such numbers. Only values that need all of their type's range leave no doubt.
        sure = kind == BYTES or own == FULL_RANGES[kind] or (kind != SHORTS and own in trained.values())
        return (FULL_RANGES[BYTES] if kind == BYTES else own) if sure else None
    if kind == FLOATS and levels[1] > 1 and own in ((0, 1), (-1, 1)) and values[1] > 0:
        # In a deeper range, unit floats would all be black.
        return own if FLOATS not in trained and own == FULL_RANGES[FLOATS] else None
    return levels if holds(levels, kind, values) else None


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
