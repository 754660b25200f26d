"""Chip placement's measured figures. Needs the five designs under PSTL_DATA.

    python benchmarks/chips.py costs     # the polished cost and the time of a whole fit, with the defaults
    python benchmarks/chips.py cores     # the same fit on one thread, two threads and two ranks
    python benchmarks/chips.py scaling   # 500 hard macros against 5,000
    python benchmarks/chips.py speed     # the time of one evaluation of the proxy cost

Time them on an idle machine. Further options, such as --model.episodes=600, go to fit. costs adds each result
to results/chips.jsonl, and a second call goes on where the first stopped.
"""

import argparse
import timeit
from functools import partial
from itertools import product
from statistics import median

import records
from records import show

from pstl_lightning.files import find_data
from pstl_lightning.placement import load_design
from pstl_lightning.placement.cost.proxy import proxy_cost

DESIGNS = ["ariane", "ariane133", "ibm01", "ibm02", "ibm03"]
REBUILT = {"ariane", "ibm01", "ibm02", "ibm03"}
CONFIG = records.ROOT / "configs/chips/ariane133_ibm01.yaml"
# Seconds for one evaluation by TILOS's Python evaluator, on the same kind of machine as docs/benchmarks.md.
TILOS_SECONDS = {"ibm01": 2.2, "ariane133": 8.6}


def labelled(design):
    return f"{design} (rebuilt)" if design in REBUILT else design


def fit(options, threads=2):
    """Return the costs of one fit in a process of its own, with that process's seconds and memory."""
    found = records.command(["fit", f"--config={CONFIG}", "--trainer.accelerator=cpu", *options], threads)
    [run] = found.pop("runs")
    if not all(design["legal"] for design in run["designs"].values()):
        raise SystemExit(f"{options} wrote an illegal placement.")
    return {"before_polish": round(run["before_polish"], 4), "proxy": round(run["test"], 4), **found}


def costs(options, more):
    path = records.RESULTS / "chips.jsonl"
    for seed, target in product(range(options.seeds), options.designs):
        source = "ariane" if target == "ariane133" else "ariane133"
        own = [f"--source.designs={source}", f"--data.designs={target}", f"--seed_everything={seed}"]
        case = {"target": target, "seed": seed, "options": " ".join(more)}
        records.record(path, case, partial(fit, [*own, "--method=pstl", *more]))
    results = records.newest(path, "target", "seed", "options")
    rows = [["Target", "Before polish", "Polished", "Each seed", "Most seconds", "Most GiB"]]
    for target, runs in results[results.options == " ".join(more)].groupby("target"):
        means = (f"{runs[name].mean():.3f}" for name in ("before_polish", "proxy"))
        each = ", ".join(f"{cost:.3f}" for cost in runs.proxy)
        rows.append([labelled(target), *means, each, f"{runs.seconds.max():.0f}", f"{runs.gib.max():.1f}"])
    show("Proxy cost of pstl", rows)


def cores(options, more):
    ranks = ["--trainer.devices=2", "--trainer.strategy=ddp"]
    runs = {"one thread": fit(more, 1), "two threads": fit(more, 2), "two ranks": fit([*more, *ranks], 1)}
    rows = [
        [
            name,
            f"{run['seconds']:.0f}",
            f"{runs['one thread']['seconds'] / run['seconds']:.2f}",
            str(run["proxy"]),
        ]
        for name, run in runs.items()
    ]
    show("A whole fit on ibm01", [["On", "Seconds", "Speed-up", "Proxy cost"], *rows])


def scaling(options, more):
    work = ["--method=scratch", "--model.episodes=100", "--model.polish=1000", *more]
    rows = [["Hard macros, and as many soft", "Seconds of the method", "Of the process", "GiB"]]
    for count in (500, 5000):
        sizes = [f"--data.hard={count}", f"--data.soft={count}"]
        found = records.command(["fit", f"--config={CONFIG.with_name('quickstart.yaml')}", *work, *sizes])
        figures = found["runs"][0]["seconds"], found["seconds"], found["gib"]
        rows.append([f"{count:,}", *(f"{figure:.1f}" for figure in figures)])
    show("A generated design, with the same work per macro", rows)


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
    suites = {suite.__name__: suite for suite in (costs, cores, scaling, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--designs", nargs="+", default=DESIGNS, help="Folders under PSTL_DATA/chips.")
    parser.add_argument("--seeds", type=int, default=3)
    options, more = parser.parse_known_args()
    suites[options.suite](options, more)


if __name__ == "__main__":
    main()
