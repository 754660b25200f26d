"""``report.html``: one offline page, made from what the run folder holds."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pstl_lightning.transfer.comparison import Comparison, Estimate, Line, number
from pstl_lightning.transfer.report import charts
from pstl_lightning.transfer.storage.formats import read_json, write_text

_VERDICTS = {
    "better": "beat fine-tuning",
    "worse": "lost to fine-tuning",
    "within noise": "is within noise of fine-tuning",
    "one seed cannot tell": "cannot be told from fine-tuning on one seed",
    "no score": "cannot be compared, because a run has no finite score",
}


def write_report(folder: Path) -> Path:
    """Write the report of the run in ``folder``, and return its path."""
    results = read_json(folder / "results.json")
    comparison = Comparison(results["metric"], results["mode"], results["runs"])
    searches = [line for line in comparison.lines if line.row.strategy]
    # The rows search and pstl share their search.
    first_searches = {line.row.strategy: line for line in reversed(searches)}
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["base64"] = lambda image: base64.b64encode(image).decode()
    page = templates.get_template("report.html.j2").render(
        name=folder.resolve().name,
        comparison=comparison,
        answers=[_answer(line, comparison) for line in searches or comparison.lines[:1]],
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


def _answer(line: Line, comparison: Comparison) -> dict[str, str]:
    """Say whether the row beat fine-tuning, by how much, how surely and at what cost."""
    score, seconds = line.estimate("test_full"), line.estimate("seconds").mean or 0.0
    if line.difference is None or comparison.reference is None:
        missing = "the search" if line is comparison.reference else "fine-tuning"
        return {
            "verdict": "",
            "claim": f"{line.row.label} reached {comparison.metric} {score.text()} in {seconds:.1f} s",
            "detail": f"This run left out {missing}. To set them side by side, run compare on its config.",
        }
    reference = comparison.reference
    mean, margin = line.difference.mean, line.difference.margin
    surely = ""
    if mean is not None and margin is not None:
        ends = f"{number(mean - margin, '+')} to {number(mean + margin, '+')}"
        surely = f" (95% interval {ends}, paired over {len(line.runs)} seeds)"
    claim = _VERDICTS[line.verdict].replace("fine", "untuned fine" if reference.untuned else "fine")
    return {
        "verdict": line.verdict,
        "claim": f"{line.row.label} {claim}",
        "detail": (
            f"Its {comparison.metric} is {number(score.mean)} against "
            f"{number(reference.estimate('test_full').mean)}, a difference of {number(mean, '+')}{surely}. "
            f"It took {seconds:.1f} s against {reference.estimate('seconds').mean:.1f} s. "
            f"{' '.join(comparison.caveats(reference, line))}"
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
