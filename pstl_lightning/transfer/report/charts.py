"""Coordinates, from 0 to 100, for the charts that the report draws."""

from collections.abc import Sequence
from dataclasses import dataclass

from pstl_lightning.callbacks.history import Point
from pstl_lightning.transfer.comparison import Comparison

_MOST_CHARTS = 4
_MOST_POINTS = 200


@dataclass(frozen=True)
class CurveChart:
    """One logged value against the step, with an SVG polyline per seed."""

    name: str
    low: float
    high: float
    steps: int
    lines: list[str]


@dataclass(frozen=True)
class DifferenceBar:
    """Where a row's mean, interval and seeds lie on an axis whose middle is fine-tuning, and right better."""

    label: str
    verdict: str
    text: str
    mean: float
    start: float
    end: float
    seeds: list[float]


def curve_charts(seeds: Sequence[Sequence[Point]]) -> list[CurveChart]:
    """Return charts of the first few values that were logged more than once."""
    names = {name for points in seeds for point in points for name in point} - {"step", "candidates"}
    charts = []
    for name in sorted(names, key=lambda name: ("fitness" not in name, "loss" not in name, name)):
        series = [
            [(point["step"], point[name]) for point in points if isinstance(point.get(name), int | float)]
            for points in seeds
        ]
        if max(map(len, series)) < 2:
            continue
        values = [value for own in series for _, value in own]
        low, high, steps = min(values), max(values), max(own[-1][0] for own in series if own)
        lines = [
            " ".join(
                f"{_scale(step, 1, steps):.1f},{100 - _scale(value, low, high):.1f}"
                for step, value in [*own[:: 1 + len(own) // _MOST_POINTS], *own[-1:]]
            )
            for own in series
        ]
        charts.append(CurveChart(name, low, high, steps, lines))
    return charts[:_MOST_CHARTS]


def difference_chart(comparison: Comparison) -> list[DifferenceBar]:
    """Return a bar for each row that has a difference from fine-tuning."""
    if comparison.reference is None:
        return []
    sign = 1 if comparison.mode == "max" else -1
    rows = []
    for line in comparison.lines:
        if line.difference is not None and line.difference.mean is not None:
            mean, margin = sign * line.difference.mean, line.difference.margin or 0.0
            seeds = [
                sign * (run["test_full"] - comparison.reference.runs[seed]["test_full"])
                for seed, run in line.runs.items()
            ]
            rows.append((line, line.difference.text("+"), [mean, mean - margin, mean + margin, *seeds]))
    reach = 1.05 * max((abs(value) for *_, values in rows for value in values), default=0.0)
    bars = []
    for line, text, values in rows:
        mean, start, end, *seeds = (round(_scale(value, -reach, reach), 2) for value in values)
        bars.append(DifferenceBar(line.row.label, line.verdict, text, mean, start, end, seeds))
    return bars


def _scale(value: float, low: float, high: float) -> float:
    return 50.0 if high == low else 100 * (value - low) / (high - low)
