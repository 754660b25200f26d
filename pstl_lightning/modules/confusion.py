"""The image domain's picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.modules.pictures import save_picture, shortened

MAX_NUMBERED, MAX_NAMED = 20, 60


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
        names = [shortened(name) for name in classes]
        axes.set_xticks(range(len(names)), names, parse_math=False, fontsize=9)
        if max(map(len, names)) > 3:
            for label in axes.get_xticklabels():
                label.set(rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=9)
    if len(classes) <= MAX_NUMBERED:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    save_picture(figure, path)
