"""The image domain's picture."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.files import atomic_write

MAX_NUMBERED, MAX_NAMED, MAX_NAME_LENGTH = 20, 60, 24


def draw_confusion(counts: NDArray[np.int64], classes: Sequence[str], path: Path) -> None:
    """Write a PNG of ``counts`` (true class, predicted class), shaded by the share of each true class."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = min(10.0, 3.0 + 0.28 * len(classes))
    figure = Figure(figsize=(side + 0.8, side), layout="constrained")
    axes = figure.subplots()
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(shading, shrink=0.7, label="share of the true class", format=PercentFormatter(1))
    title = f"{counts.trace() / counts.sum():.1%} right of {counts.sum():,} held-out images"
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    if len(classes) <= MAX_NAMED:
        names = [_shortened(name) for name in classes]
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, names)) > 3 else {}
        axes.set_xticks(range(len(names)), names, parse_math=False, fontsize=9, **slant)
        axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=9)
    if len(classes) <= MAX_NUMBERED:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    with atomic_write(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(partial, format="png", dpi=100)


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[1 - half :]}"
