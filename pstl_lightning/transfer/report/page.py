"""``report.html``: one offline page, made from what the run folder holds."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pstl_lightning.transfer.comparison import REFERENCE, Comparison, Estimate, Line, number
from pstl_lightning.transfer.report import charts
from pstl_lightning.transfer.storage.formats import read_json, write_text

_VERDICTS = {
    "better": "beat {}",
    "worse": "lost to {}",
    "within noise": "is within noise of {}",
    "one seed cannot tell": "cannot be told from {} on one seed",
    "no score": "cannot be compared with {}, because a run has no finite score",
}


def write_report(folder: Path) -> Path:
    """Write the report of the run in ``folder``, and return its path."""
    results = read_json(folder / "results.json")
    comparison = Comparison(results["metric"], results["mode"], results["runs"])
    searches = [line for line in comparison.lines if line.row.strategy]
    # The rows search and pstl share their search.
    first_searches = {line.row.strategy: line for line in reversed(searches)}
    title, answers = _opening(comparison)
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["base64"] = lambda image: base64.b64encode(image).decode()
    page = templates.get_template("report.html.j2").render(
        name=folder.resolve().name,
        comparison=comparison,
        title=title,
        answers=answers,
        differences=charts.difference_chart(comparison),
        curves={title: charts.curve_charts(seeds) for title, seeds in _curves(folder, comparison).items()},
        colours=charts.COLOURS,
        changes={line.row.label: _changes(line) for line in reversed(first_searches.values())},
        notes=_notes(comparison),
        caveats=[*comparison.caveats(), *results.get("notes", ())],
        pictures={seed: _pictures(folder, comparison, seed) for seed in comparison.seeds},
        versions=read_json(folder / "run.json")["versions"],
        config=(folder / "config.yaml").read_text(encoding="utf-8"),
        number=number,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _opening(comparison: Comparison) -> tuple[str, list[dict[str, str]]]:
    """Return the page's heading and its answers: on fine-tuning, and on any baseline that did better."""
    best = comparison.against_best()
    rivals = {own.reference.row: own for own in (comparison, best) if own.reference}
    answers = [
        _answer(line, own, own is best and len(comparison.lines) > 2)
        for own in reversed(rivals.values())
        for line in own.lines
        if line.row.strategy and line.difference
    ]
    if answers:
        return f"Did the search beat {'the baselines' if len(best.lines) > 2 else _name(best)}?", answers
    line = best.reference or comparison.lines[0]
    held_out = f" on {count} held-out samples" if (count := comparison.samples("test_full")) else ""
    answer = {
        "verdict": "",
        "claim": f"It took {line.estimate('seconds').mean:.1f} s{held_out and ', and was scored'}{held_out}",
        "detail": "To set the search beside fine-tuning and the other baselines, run compare on this config.",
    }
    return f"{line.row.label}: {comparison.metric} {line.estimate('test_full').text()}", [answer]


def _name(comparison: Comparison) -> str:
    assert comparison.reference is not None
    row, untuned = comparison.reference.row, "untuned " * bool(comparison.reference.untuned)
    return untuned + ("fine-tuning" if row == REFERENCE else row.label)


def _answer(line: Line, comparison: Comparison, is_best: bool) -> dict[str, str]:
    """Say whether the row beat the reference, by how much, how surely and at what cost."""
    reference = comparison.reference
    assert reference is not None and line.difference is not None
    mean, margin = line.difference.mean, line.difference.margin
    surely = ""
    if mean is not None and margin is not None:
        ends = f"{number(mean - margin, '+')} to {number(mean + margin, '+')}"
        surely = f" (95% interval {ends}, paired over {len(line.runs)} seeds)"
    scores = [number(own.estimate("test_full").mean) for own in (line, reference)]
    seconds = [f"{own.estimate('seconds').mean:.1f} s" for own in (line, reference)]
    rival = _name(comparison) + " (the best baseline)" * is_best
    return {
        "verdict": line.verdict,
        "claim": f"{line.row.label} {_VERDICTS[line.verdict].format(rival)}",
        "detail": (
            f"Its {comparison.metric} is {' against '.join(scores)}, a difference of {number(mean, '+')}"
            f"{surely}. It took {' against '.join(seconds)}. {' '.join(comparison.caveats(reference, line))}"
        ).strip(),
    }


def _changes(line: Line) -> list[dict[str, Any]]:
    """Return each layer's mean relative change, and in how many seeds it was rebuilt."""
    summaries = [run["search"] for run in line.runs.values()]
    layers = dict.fromkeys(
        name for summary in summaries for name in (*summary["changed"], *summary["rebuilt"])
    )
    return [
        {
            "layer": layer,
            "change": Estimate.of([summary["changed"].get(layer, 0.0) for summary in summaries]).mean,
            "rebuilt": sum(layer in summary["rebuilt"] for summary in summaries),
        }
        for layer in layers
    ]


def _notes(comparison: Comparison) -> dict[tuple[str, str], list[int]]:
    """Return the seeds in which each row had each thing to say."""
    seeds: dict[tuple[str, str], list[int]] = {}
    for line in comparison.lines:
        for seed, run in line.runs.items():
            for note in run.get("notes", ()):
                seeds.setdefault((line.row.label, note), []).append(seed)
    return seeds


def _curves(folder: Path, comparison: Comparison) -> dict[str, list[Any]]:
    """Return each stage's curve for each seed, once however many rows share it, at the rate that was kept."""
    stages: dict[str, dict[int, Any]] = {"source": {}}
    for line in comparison.lines:
        for seed, run in line.runs.items():
            for stage, path in run.get("stages", {}).items():
                title = "source" if stage == "source" else f"{line.row.owner(stage).label}: {stage} stage"
                record = read_json(folder / path / "stage.json")
                rate = f"x{record['rate_factor']}" if "rate_factor" in record else record.get("learning_rate")
                kept = record["curves"].get(f"target_lr{rate}")
                stages.setdefault(title, {})[seed] = kept or next(iter(record["curves"].values()), [])
    return {title: [own.get(seed, []) for seed in comparison.seeds] for title, own in stages.items()}


def _pictures(folder: Path, comparison: Comparison, seed: int) -> dict[str, bytes]:
    return {
        f"{line.row.label}: {path.stem}": path.read_bytes()
        for line in comparison.lines
        if seed in line.runs
        for path in sorted((folder / line.runs[seed]["folder"]).glob("*.png"))
    }
