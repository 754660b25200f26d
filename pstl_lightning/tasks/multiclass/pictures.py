"""The pictures of a classifier's answers."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from pstl_lightning.figures import save_picture, shortened
from pstl_lightning.tasks.multiclass.metrics import CALIBRATION_BINS

MAX_NUMBERED = 20
MAX_NAMED = 60
_NAMES = FontProperties(size=9)


def draw_confusion(counts: NDArray[np.int64], classes: Sequence[str], noun: str, path: Path) -> None:
    """Write a PNG of ``counts`` (true class, predicted class), shaded by the share of each true class."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    names = [shortened(name) for name in classes] if len(classes) <= MAX_NAMED else []
    # In inches. A layout engine would find the margins too, but takes twice as long as the drawing.
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        widths = [text_to_path.get_text_width_height_descent(name, _NAMES, False)[0] / 72 for name in names]
    side = min(8.0, 2.3 + 0.28 * len(classes))
    margin = 0.5 + max(widths, default=0.4)
    size = np.array([margin + side + 1.1, margin + side + 0.45])
    figure = Figure(figsize=tuple(size))
    axes, bar = (
        figure.add_axes(tuple(np.array(box) / np.tile(size, 2)))
        for box in ([margin, margin, side, side], [margin + side + 0.15, margin, 0.15, side])
    )
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(shading, bar, label="share of the true class", format=PercentFormatter(1))
    title = f"{counts.trace() / counts.sum():.1%} right of {counts.sum():,} held-out {noun}"
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.set_title(title, y=1, fontsize=11)
    if names:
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


def draw_reliability(
    confidence: NDArray[np.float32],
    right: NDArray[np.bool_],
    error: float,
    noun: str,
    path: Path,
    of_labels: bool = False,
) -> None:
    """Write a PNG of how often the answers in each bin of ``confidence`` were right, above their number.

    With ``of_labels``, an answer says that one sample has one label. Most of those are near 0.
    """
    counts, edges = np.histogram(confidence, CALIBRATION_BINS, (0, 1))
    sure, hit = (
        np.histogram(confidence, edges, weights=values.astype(float))[0][counts > 0] / counts[counts > 0]
        for values in (confidence, right)
    )
    figure = Figure(figsize=(4.6, 5.2))
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    figure.subplots_adjust(0.16, 0.1, 0.95, 0.92, hspace=0.1)
    top.plot((0, 1), (0, 1), "--", color="grey", linewidth=1, label="as right as it is sure")
    top.vlines(sure, sure, hit, linewidth=1, alpha=0.5)
    areas = 10 + 300 * counts[counts > 0] / counts.sum()
    top.scatter(sure, hit, areas, clip_on=False, zorder=3)
    title = f"{right.mean():.1%} right, {confidence.mean():.1%} sure: calibration error {error:.3f}"
    title = f"Every label of every sample: calibration error {error:.3f}" if of_labels else title
    top.set(xlim=(0, 1), ylim=(0, 1), ylabel="had the label" if of_labels else "answers that were right")
    top.set_title(title, fontsize=10, pad=12, y=1)
    top.legend(loc="upper left", frameon=False)
    bottom.stairs(counts, edges, fill=True)
    bottom.set(xlabel="probability of the predicted class", ylabel=noun)
    if of_labels:
        bottom.set(xlabel="probability of the label", yscale="log")
    for axis in (top.yaxis, bottom.xaxis):
        axis.set_major_formatter(PercentFormatter(1))
    save_picture(figure, path)
