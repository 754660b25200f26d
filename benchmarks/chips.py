"""Chip placement's measured figures. Needs the five designs under PSTL_DATA.

    python benchmarks/chips.py costs     # pstl, finetune and restarts on each design
    python benchmarks/chips.py table     # the thesis's Tables 5.1 and 5.2, and its Figure 5.1
    python benchmarks/chips.py small     # PPO improves the thesis's policy on a small design
    python benchmarks/chips.py speed     # the time of one evaluation of the proxy cost

Runs are kept under --output, and resumed by the same code and options. Any further options, such as
--model.episodes 600, go to compare.
"""

import argparse
import json
import sys
import timeit
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

import pandas as pd
from records import run_folder, show

from pstl_lightning import cli
from pstl_lightning.files import find_data
from pstl_lightning.placement import load_design
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.io.pictures import draw_curves

DESIGNS = ["ariane", "ariane133", "ibm01", "ibm02", "ibm03"]
REBUILT = {"ariane", "ibm01", "ibm02", "ibm03"}
CONFIG = Path(__file__).parents[1] / "configs/chips/ariane133_ibm01.yaml"
SEARCHES = {
    "Greedy": ["--search", "Greedy"],
    "Greedy, unscaled": ["--search", "Greedy", "--search.scale_output", "false"],
    "Subspace": ["--search", "Subspace"],
}
# Seconds for one evaluation by TILOS's Python evaluator, on the same kind of machine as docs/benchmarks.md.
TILOS_SECONDS = {"ibm01": 2.2, "ariane133": 8.6}


def compare(folder, source, target, methods, seeds, more, search="Subspace"):
    """Run, resume or just read one compare. Return its runs, each with the curve of its episodes."""
    arguments = ["--config", CONFIG, "--source.designs", source, "--data.designs", target, "--seeds", seeds]
    arguments += ["--methods", json.dumps(methods), "--strategies", f"[{SEARCHES[search][1]}]"]
    arguments += [*SEARCHES[search], "--output", folder, "--resume", folder.exists(), *more]
    with redirect_stdout(sys.stderr):
        cli.main(["compare", *map(str, arguments)])
    runs = json.loads((folder / "results.json").read_text())["runs"]
    for run in runs:
        run["curve"] = pd.read_csv(next((folder / run["folder"]).glob("*_episodes.csv")))
    return runs


def labelled(design):
    return f"{design} (rebuilt)" if design in REBUILT else design


def costs(options, more):
    rows = [
        ["target", "method", "before polish", "each seed", "polished", "each seed", "episodes", "seconds"]
    ]
    for target in options.designs:
        source = "ariane" if target == "ariane133" else "ariane133"
        for method in options.methods:
            polished = method in options.polish
            folder = options.output / "costs" / target / (method if polished else f"{method}-unpolished")
            own = more if polished else [*more, "--model.polish", "0"]
            runs = compare(folder, source, target, [method], options.seeds, own)
            if not all(design["legal"] for run in runs for design in run["designs"].values()):
                raise SystemExit(f"{method} wrote an illegal placement of {target}.")
            row = [labelled(target), f"`{method}`"]
            for values in ([run[key] for run in runs] for key in ("before_polish", "test")):
                row += [f"{fmean(values):.3f}", " ".join(f"{value:.3f}" for value in values)]
            if not polished:
                row[-2:] = "", ""
            seconds = fmean(run["seconds"] + run.get("source_seconds", 0) for run in runs)
            rows.append([*row, f"{fmean(run['episodes'] for run in runs):.0f}", f"{seconds:.0f}"])
    show("Proxy cost. Seconds include source training and any polish.", rows)


def table(options, more):
    """Every source against every target. As in the thesis there is no polish, and a run per pair."""
    found, more = {}, ["--model.polish", "0", *more]
    for target in options.designs:
        home = options.output / "table" / target
        runs = [
            (None, "", run)
            for run in compare(home / "alone", target, target, ["scratch", "restarts"], 1, more)
        ]
        for source in (design for design in options.designs if design != target):
            for search in SEARCHES:
                methods = ["zero_shot", "finetune"] * (search == "Greedy") + ["search", "pstl"]
                folder = home / source / search.replace(", ", "-")
                runs += [
                    (source, search, run) for run in compare(folder, source, target, methods, 1, more, search)
                ]
        for source, search, run in runs:
            label = f"{run['method']} ({search})" if run["strategy"] else run["method"]
            found.setdefault(label, {}).setdefault(target, {})[source] = run

    for title, summary, least in (("Table 5.1: mean", fmean, 1), ("Table 5.2: standard deviation", stdev, 2)):
        rows = [["method", *map(labelled, options.designs)]]
        for label, targets in found.items():
            scores = [[run["test"] for run in runs.values()] for runs in targets.values()]
            if all(len(values) >= least for values in scores):
                rows.append([label, *(f"{summary(values):.3f}" for values in scores)])
        show(f"{title} of the proxy cost over sources", rows)

    source, target = options.designs[:2]
    curves = {}
    for label in ("scratch", "finetune", "pstl (Greedy)", "pstl (Subspace)"):
        runs = found[label][target]
        curves[label] = (runs.get(source) or runs[None])["curve"]
    draw_curves(options.output / "figure_5_1.png", f"{labelled(source)} to {labelled(target)}", curves)
    print(f"\nFigure 5.1: {options.output / 'figure_5_1.png'}")


def small(options, more):
    design = "toy_macro_stdcell"
    thesis = ["--model.policy", "thesis", "--model.learning_rate", "0.004", "--model.polish", "0", *more]
    rows = [["seed", "first 90 episodes", "last 90 episodes"]]
    for run in compare(options.output / "small", design, design, ["scratch"], options.seeds, thesis):
        means = run["curve"]["proxy"]
        rows.append([str(run["seed"]), f"{means[:5].mean():.3f}", f"{means[-5:].mean():.3f}"])
    show(f"Mean proxy cost of the thesis's policy on {design}", rows)


def speed(options, more):
    rows = [["design", "milliseconds", "times faster than TILOS's evaluator"]]
    for name in options.designs:
        design = load_design(find_data(f"chips/{name}", "--designs"))
        evaluate = partial(proxy_cost, design, design.netlist.position)
        evaluate()
        seconds = median(timeit.repeat(evaluate, number=1, repeat=300))
        ratio = f"{TILOS_SECONDS[name] / seconds:,.0f}" if name in TILOS_SECONDS else ""
        rows.append([labelled(name), f"{1000 * seconds:.2f}", ratio])
    show("Median time of one evaluation", rows)


def main():
    suites = {suite.__name__: suite for suite in (costs, table, small, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--output", type=Path, default=Path("runs/chips"))
    parser.add_argument("--designs", nargs="+", default=DESIGNS, help="Folders under PSTL_DATA/chips.")
    parser.add_argument("--methods", nargs="+", default=["pstl", "finetune", "restarts"], help="For costs.")
    parser.add_argument("--polish", nargs="+", default=["pstl"], help="The methods that costs polishes.")
    parser.add_argument("--seeds", type=int, default=3, help="For costs and small.")
    options, more = parser.parse_known_args()
    options.output = run_folder(options.output, more)
    suites[options.suite](options, more)


if __name__ == "__main__":
    main()
