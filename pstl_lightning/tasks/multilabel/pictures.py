"""The picture of how well each of several labels is found."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pstl_lightning.figures import save_picture, shortened

MOST_DRAWN = 60


def draw_labels(
    names: Sequence[str],
    counts: NDArray[np.int64],
    shares: Mapping[str, NDArray[np.float32]],
    title: str,
    path: Path,
) -> None:
    """Write a PNG of the commonest labels' ``f1``, ``precision`` and ``recall``, beside their ``counts``."""
    drawn = np.argsort(-counts, kind="stable")[:MOST_DRAWN]
    rows = np.arange(len(drawn))
    figure = Figure(figsize=(7, 1.5 + 0.22 * len(drawn)), layout="constrained")
    axes = figure.subplots()
    axes.barh(rows, shares["f1"][drawn], color="C0", alpha=0.4, label="F1")
    for name, style in (("precision", "oC1"), ("recall", "xC2")):
        axes.plot(shares[name][drawn], rows, style, markersize=5, clip_on=False, label=name)
    ticks = [f"{shortened(names[at])} ({counts[at]:,})" for at in drawn]
    axes.set_yticks(rows, ticks, fontsize=9, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(drawn) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.3)
    if len(drawn) < len(names):
        title += f"; the commonest {len(drawn)} of {len(names):,} labels"
    axes.set_title(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save_picture(figure, path)
