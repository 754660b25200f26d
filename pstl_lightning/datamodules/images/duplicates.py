"""Find the pictures that are resized or recompressed duplicates of one another.

Both leave a picture's lowest frequencies nearly as they were. Two pictures are duplicates if those agree
closely, and far more so than they do with the next most similar one: among digits or solar cells, many agree.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

FREQUENCIES, INDEXED, COLOURED = 12, 6, 2
"""How many cosines of each axis describe a picture's brightness, look it up, and describe its colours."""
GRAIN = 12
"""Pixel noise is sampled on a grid of this many points a side."""
SKETCH = np.dtype(
    [
        ("shape", "f4", (FREQUENCIES, FREQUENCIES)),
        ("colour", "f4", 3 * COLOURED**2),
        ("grain", "i1", (GRAIN, GRAIN)),
        ("size", "i4", 2),
    ]
)
TOLERANCES = {16: 0.15, 32: 0.1, 64: 0.1, 128: 0.05}
"""The share of their contrast by which duplicates differ, from the shorter side's pixels."""
FAINT, LIMIT = 10.0, 0.5
"""Rounding does not shrink with contrast, so less of it counts as so many grey levels, up to that share."""
COLOUR_NOISE = 6.0
GAP = 3.0
"""The next most similar picture differs this many times as much as a duplicate."""
NEIGHBOURS = 32
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)

Sketches = NDArray[np.void]
Floats = NDArray[np.floating[Any]]


def sketch(images: NDArray[np.uint8]) -> Sketches:
    """Return the lowest cosine coefficients, in grey levels, of (images, height, width, 1 or 3 channels)."""
    sketches = np.empty(len(images), SKETCH)
    sketches["size"] = images.shape[1:3]
    ys, xs = (np.linspace(min(1, side - 1), side - 1, GRAIN).astype(int) for side in images.shape[1:3])
    # (images, GRAIN, 2, GRAIN, 2, channels): a square of four pixels at each point.
    squares = images[:, np.add.outer(ys, [0, -1])[..., None, None], np.add.outer(xs, [0, -1])]
    diagonal = np.diff(np.diff(squares.astype(np.float32), axis=2), axis=4)[:, :, 0, :, 0]
    sketches["grain"] = (diagonal * LUMA).sum(-1).round().clip(-16, 16)  # So that no edge outweighs it.
    if max(images.shape[1:3]) > 512:
        small = (Image.fromarray(it.squeeze()).resize((256, 256), Image.Resampling.BILINEAR) for it in images)
        images = np.stack([np.atleast_3d(np.asarray(image)) for image in small])
    planes = _cosines(images.shape[1]) @ np.moveaxis(images, 3, 1) @ _cosines(images.shape[2]).T
    planes = np.broadcast_to(planes, (len(images), 3, FREQUENCIES, FREQUENCIES))
    sketches["shape"] = np.einsum("c,ncij->nij", LUMA, planes)
    sketches["shape"][:, 0, 0] = 0
    sketches["colour"] = planes[..., :COLOURED, :COLOURED].reshape(len(images), -1)
    return sketches


def find_duplicates(sketches: Sketches, most: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the (pairs, 2) indices of duplicates. One with over its ``most`` look-alikes is typical."""
    keys = sketches["shape"][:, :INDEXED, :INDEXED].reshape(len(sketches), -1)
    contrast = np.linalg.norm(keys, axis=1, keepdims=True)
    patterned = np.flatnonzero(contrast > 0.01)  # Nothing tells where a blank picture came from.
    if len(patterned) < 2:
        return np.empty((0, 2), np.int64)
    sketches, most, keys = sketches[patterned], most[patterned], keys[patterned] / contrast[patterned]
    tree = KDTree(keys)

    def neighbours(rows: NDArray[np.int64], count: int, slack: float) -> tuple[NDArray[np.int64], ...]:
        """Return the (rows, count) indices, differences and verdicts of the nearest pictures, in order."""
        found = tree.query(keys[rows], count + 1, eps=slack, distance_upper_bound=3 * LIMIT)[1]
        row, column = np.nonzero((found < len(keys)) & (found != rows[:, None]))
        differences, alike = np.full(found.shape, np.inf), np.zeros(found.shape, bool)
        compared = _compare(sketches[rows[row]], sketches[found[row, column]])
        differences[row, column], alike[row, column] = compared
        order = differences.argsort(1)[:, :count]
        return tuple(np.take_along_axis(each, order, 1) for each in (found, differences, alike))

    pairs = []
    # In the tree's own order, one picture's search visits the memory that the last one's did.
    for rows in np.array_split(tree.indices, len(keys) // 256 + 1):
        # A rough search is enough to meet a duplicate, which lies far nearer than others. It keeps the time
        # about linear, where an exact one in so many dimensions would visit most of the tree.
        rows = rows[neighbours(rows, 3, slack=8)[2].any(1)]
        found, differences, alike = neighbours(rows, NEIGHBOURS, slack=1)
        before_gap = alike[:, :-1] & (differences[:, 1:] > GAP * differences[:, :-1])
        before_gap &= np.arange(NEIGHBOURS - 1) < most[rows, None]
        row, column = np.nonzero(alike[:, :-1] & (before_gap[:, ::-1].cumsum(1)[:, ::-1] > 0))
        pairs.append(np.stack([rows[row], found[row, column]], 1))
    return np.take(patterned, np.concatenate(pairs))


def _compare(ours: Sketches, theirs: Sketches) -> tuple[Floats, NDArray[np.bool_]]:
    """Return each pair's difference as a share of its contrast, and whether that is small enough."""
    resized = (ours["size"] != theirs["size"]).any(1)
    smaller = np.minimum(ours["size"], theirs["size"])
    # Resampling spoils the upper half of the smaller picture's frequencies.
    steps = np.arange(FREQUENCIES, dtype=np.float32)
    rows, columns = (
        steps < np.where(resized, np.maximum(side / 2, 4), np.inf)[:, None] for side in smaller.T
    )
    kept = rows[:, :, None] & columns[:, None, :]
    mean, difference = (ours["shape"] + theirs["shape"]) / 2, (ours["shape"] - theirs["shape"]) * kept

    def discount(change: Floats, most: Floats | float) -> Floats:
        """Take from the difference the multiple of ``change``, up to ``most``, that fits it best."""
        change = change * kept
        multiple = _dot(difference, change) / (_dot(change, change) + 1e-12)
        return np.asarray(difference - multiple.clip(-most, most)[:, None, None] * change)

    # To first order, resampling blurs by about a pixel, and shifts by up to half of one.
    difference = discount(mean * np.add.outer(steps**2, steps**2), 10 / smaller.min(1) ** 2)
    difference = discount(_slope() @ mean, 0.5 * resized / smaller[:, 0])
    difference = discount(mean @ _slope().T, 0.5 * resized / smaller[:, 1])
    contrast = np.sqrt(_dot(mean, mean * kept)) + 1e-6
    share = np.sqrt(_dot(difference, difference)) / contrast
    tint = np.abs(ours["colour"] - theirs["colour"]).max(1, initial=0)
    tolerance = np.interp(smaller.min(1), list(TOLERANCES), list(TOLERANCES.values()))
    close = share < np.minimum(tolerance * np.maximum(1, FAINT / contrast), LIMIT)
    close &= tint < COLOUR_NOISE + tolerance * contrast
    return share, close & (
        resized | ~_taken_apart(*(it["grain"].astype(np.float32) for it in (ours, theirs)))
    )


def _taken_apart(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """Tell two exposures of a scene, each with its own noise. A duplicate keeps the noise, or loses it."""
    weaker, stronger = np.sort([_dot(ours, ours), _dot(theirs, theirs)], axis=0)
    return np.asarray(
        (weaker > (4 * GRAIN) ** 2) & (weaker > 0.6 * stronger) & (_dot(ours, theirs) < 0.3 * weaker)
    )


def _dot(ours: Floats, theirs: Floats) -> Floats:
    return np.asarray(np.einsum("nij,nij->n", ours, theirs))


@lru_cache(256)
def _cosines(length: int) -> Floats:
    """Return the (frequencies, length) transform, scaled so that coefficients do not depend on the length."""
    steps = np.arange(FREQUENCIES)[:, None]
    waves = np.cos(np.pi * steps * (np.arange(length) + 0.5) / length) * np.where(steps, np.sqrt(2), 1)
    return np.asarray(waves * (steps < length) / length, dtype=np.float32)


@lru_cache(1)
def _slope() -> Floats:
    """Return the matrix that turns coefficients into those of the derivative along a side of length 1."""
    waves = _cosines(256)
    return np.asarray(256**2 * waves @ np.gradient(waves, axis=1).T, dtype=np.float32)
