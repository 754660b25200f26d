"""The report's charts, as SVG images that suit a light page and a dark one."""

import io
from collections.abc import Sequence

from matplotlib import style
from matplotlib.figure import Figure

from pstl_lightning.callbacks.history import Point
from pstl_lightning.transfer.comparison import Comparison

COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#64748b")
"""A colour for each seed, in turn."""
_GREY, _TONES = "#778291", {"better": "#059669", "worse": "#dc2626"}
_MOST_CHARTS = 4
_STYLE = {
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "text.parse_math"), False),
    "axes.formatter.limits": (-3, 4),
    "svg.fonttype": "none",
}


@style.context(["default", _STYLE])
def curve_charts(seeds: Sequence[Sequence[Point]]) -> dict[str, bytes]:
    """Return charts, by name, of the first few values that were logged more than once. A line is a seed."""
    names = {name for points in seeds for point in points for name in point} - {"step", "candidates"}
    charts: dict[str, bytes] = {}
    for name in sorted(names, key=lambda name: ("fitness" not in name, "loss" not in name, name)):
        series = [{p["step"]: p[name] for p in own if isinstance(p.get(name), int | float)} for own in seeds]
        if max(map(len, series)) > 1 and len(charts) < _MOST_CHARTS:
            figure = Figure(figsize=(2.7, 1.7))
            axes = figure.add_axes((0.23, 0.15, 0.72, 0.73))
            axes.set_prop_cycle(color=COLOURS)
            for values in series:
                axes.plot(list(values), list(values.values()))
            axes.locator_params(nbins=4)
            axes.locator_params("x", integer=True)
            charts[name] = _svg(figure)
    return charts


@style.context(["default", _STYLE])
def difference_chart(comparison: Comparison) -> bytes | None:
    """Return a chart of each row's difference from fine-tuning: its mean, its interval and its seeds."""
    rows = [(line, own) for line in comparison.lines if (own := line.difference) and own.mean is not None]
    if not rows or comparison.reference is None:
        return None
    figure = Figure(figsize=(7, 0.7 + 0.3 * len(rows)), layout="constrained")
    axes, reference = figure.subplots(), comparison.reference.runs
    axes.axvline(0, color=_GREY, linewidth=0.8)
    for at, (line, difference) in enumerate(rows):
        colour, paired = _TONES.get(line.verdict, _GREY), line.runs.keys() & reference
        seeds = [line.runs[seed]["test_full"] - reference[seed]["test_full"] for seed in paired]
        axes.plot(seeds, [at] * len(seeds), "|", color=colour, markersize=10, alpha=0.6)
        axes.errorbar(difference.mean or 0, at, xerr=difference.margin, fmt="o", color=colour)
    axes.set_yticks(range(len(rows)), [line.row.label for line, _ in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{comparison.metric} minus finetune's; better is right")
    axes.xaxis.set_inverted(comparison.mode == "min")
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    figure.savefig(image := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return image.getvalue()
