"""Each outcome's error, as a table and as the health domain's picture."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pstl_lightning.datamodules.health.preparation import Doubles, Scales
from pstl_lightning.figures import save_picture, shortened
from pstl_lightning.files import write_csv

MOST_DRAWN, MOST_POINTS = 60, 20_000


def scaled_mae(predicted: Doubles, outcomes: Doubles, scales: Scales, testing: bool = True) -> float:
    """Return the headline: the mean over observed outcomes, scaled to 0..1 by the training subjects."""
    span = scales.score_span if testing else scales.span
    return float((np.abs(predicted - outcomes) / span)[~np.isnan(outcomes)].mean())


def outcome_mae(predicted: Doubles, outcomes: Doubles, scales: Scales) -> dict[str, float]:
    """Return the MAE, in its own units, of each outcome that some subject has."""
    columns = zip(scales.names, np.abs(predicted - outcomes).T, outcomes.T, strict=True)
    return {name: float(e[~np.isnan(true)].mean()) for name, e, true in columns if not np.isnan(true).all()}


def report_errors(
    predicted: Doubles, outcomes: Doubles, scales: Scales, folder: Path, draw: bool = True
) -> dict[str, Any]:
    """Write ``outcome_errors.csv`` and ``predicted.png``, and return each outcome's MAE in its own units."""
    counts = np.isfinite(outcomes).sum(0)
    seen = np.flatnonzero(counts)
    errors, blind = (outcome_mae(guess, outcomes, scales) for guess in (predicted, scales.median))
    names, mae, of_median = list(errors), np.array([*errors.values()]), np.array([*blind.values()])
    scaled = mae / np.array(scales.score_span)[seen]
    columns = {"subjects": counts[seen], "mae": mae, "median_mae": of_median, "scaled_mae": scaled}
    write_csv(folder / "outcome_errors.csv", {"outcome": names} | {k: v.tolist() for k, v in columns.items()})
    if draw:
        # Around each median, or the differences between outcomes would pass for skill.
        points = [(values - scales.median) / scales.span for values in (outcomes, predicted)]
        ratios = np.divide(mae, of_median, out=np.full(len(mae), np.nan), where=of_median > 0)
        _draw(points[0], points[1], names, ratios, folder / "predicted.png")
    return {"outcome_mae": errors}


def _draw(true: Doubles, predicted: Doubles, names: list[str], ratios: Doubles, path: Path) -> None:
    order = np.argsort(ratios)
    order = order[np.linspace(0, len(order) - 1, min(len(order), MOST_DRAWN)).round().astype(int)]
    height = max(4.6, 1.1 + 0.135 * len(order))
    figure = Figure(figsize=(10, height))
    cloud = figure.add_axes((0.09, 1 - 4.0 / height, 0.36, 3.6 / height))
    bars = figure.add_axes((0.64, 0.6 / height, 0.34, 1 - 1.0 / height))
    every = 1 + true.size // MOST_POINTS
    fade = float(np.clip(1500 / true.size, 0.12, 0.6))
    cloud.plot(true[::every].ravel(), predicted[::every].ravel(), ".", markersize=3, alpha=fade)
    cloud.axline((0, 0), slope=1, color="black", linewidth=0.8)
    reach = 1.1 * float(np.nanquantile(np.abs(true), 0.999)) or 1.0
    cloud.set(xlabel="true minus training median, as a share of the range", ylabel="predicted, likewise")
    cloud.set(xlim=(-reach, reach), ylim=(-reach, reach))
    cloud.set_title(f"All outcomes of {len(true):,} held-out subjects", fontsize=11)
    bars.barh(range(len(order)), ratios[order] - 1, left=1, color=np.where(ratios[order] < 1, "C0", "C3"))
    bars.axvline(1, color="black", linewidth=0.8)
    bars.set_yticks(range(len(order)), [shortened(names[at]) for at in order], fontsize=8, parse_math=False)
    bars.set(xlabel="MAE over that of the training median", ylim=(len(order) - 0.4, -0.6))
    shown = "Each outcome" if len(order) == len(names) else f"{len(order)} of {len(names)} outcomes"
    bars.set_title(f"{shown}; below 1 beats the median", fontsize=11)
    save_picture(figure, path)
