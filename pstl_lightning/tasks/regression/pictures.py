"""The pictures of predicted numbers against true ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pstl_lightning.figures import save_picture, shortened

Doubles = NDArray[np.float64]
MOST_DRAWN = 60
MOST_POINTS = 20_000
MOST_PANELS = 9


def draw_targets(
    true: Doubles, predicted: Doubles, names: Sequence[str], medians: Doubles, noun: str, path: Path
) -> None:
    """Write a PNG with a panel for each of a few targets, in its own units. Both are (samples, targets)."""
    shown = np.flatnonzero(np.isfinite(true).any(0)).tolist()
    columns = min(len(shown), 3)
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(0.6 + 3.9 * columns, 0.3 + 4.1 * rows), layout="constrained")
    for panel, at in enumerate(shown, 1):
        known = np.isfinite(true[:, at])
        axes = figure.add_subplot(rows, columns, panel)
        values, answers = true[known, at], predicted[known, at]
        _draw_points(axes, values, answers, markersize=6)
        axes.axline((medians[at], medians[at]), slope=1, color="black", linewidth=0.8)
        both = (*axes.get_xlim(), *axes.get_ylim())
        axes.set(xlabel="true", ylabel="predicted", xlim=(min(both), max(both)), ylim=(min(both), max(both)))
        error, blind = (np.abs(values - answer).mean() for answer in (answers, medians[at]))
        title = f"{shortened(names[at])}, {known.sum():,} held-out {noun}\nMAE {error:.3g}"
        axes.set_title(f"{title}; the training median's is {blind:.3g}", fontsize=10, parse_math=False)
    save_picture(figure, path)


def draw_errors(
    true: Doubles,
    predicted: Doubles,
    errors: Mapping[str, float],
    median_errors: Mapping[str, float],
    noun: str,
    path: Path,
) -> None:
    """Write a PNG of all (samples, outcomes) values, beside each outcome's error over that of its median."""
    height = max(4.6, 1.1 + 0.135 * min(len(errors), MOST_DRAWN))
    figure = Figure(figsize=(10, height))
    cloud = figure.add_axes((0.09, 1 - 4.0 / height, 0.36, 3.6 / height))
    bars = figure.add_axes((0.64, 0.6 / height, 0.34, 1 - 1.0 / height))
    _draw_cloud(cloud, true, predicted)
    cloud.set_title(f"All outcomes of {len(true):,} held-out {noun}", fontsize=11)
    ratios = [
        error / median_errors[name] if median_errors[name] else np.nan for name, error in errors.items()
    ]
    _draw_bars(bars, list(errors), np.array(ratios))
    save_picture(figure, path)


def _draw_points(axes: Axes, true: Doubles, predicted: Doubles, markersize: int) -> None:
    every = 1 + true.size // MOST_POINTS
    fade = float(np.clip(1500 / true.size, 0.12, 0.6))
    axes.plot(true[::every].ravel(), predicted[::every].ravel(), ".", markersize=markersize, alpha=fade)


def _draw_cloud(axes: Axes, true: Doubles, predicted: Doubles) -> None:
    _draw_points(axes, true, predicted, markersize=3)
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    reach = 1.1 * float(np.nanquantile(np.abs(true), 0.999)) or 1.0
    axes.set(xlabel="true minus training median, as a share of the range", ylabel="predicted, likewise")
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach))


def _draw_bars(axes: Axes, names: list[str], ratios: Doubles) -> None:
    """Of too many outcomes, draw some that are evenly spread from the best to the worst."""
    count = min(len(names), MOST_DRAWN)
    drawn = np.argsort(ratios)[np.linspace(0, len(names) - 1, count).round().astype(int)]
    axes.barh(range(count), ratios[drawn] - 1, left=1, color=np.where(ratios[drawn] < 1, "C0", "C3"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(count), [shortened(names[at]) for at in drawn], fontsize=8, parse_math=False)
    axes.set(xlabel="MAE over that of the training median", ylim=(count - 0.4, -0.6))
    shown = "Each outcome" if count == len(names) else f"{count} of {len(names)} outcomes"
    axes.set_title(f"{shown}; below 1 beats the median", fontsize=11)
