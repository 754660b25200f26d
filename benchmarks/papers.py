"""Regenerate the thesis's Tables 5.1 to 5.5 and Figure 5.1, and the StochasticNet result.

    python benchmarks/papers.py [chips health images stochasticnet] [--seeds 3] [fit options]

Run it again to resume. It states each part's budget as it goes; docs/papers.md has the published figures.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import images

THESIS_ROWS = ["scratch", "zero_shot", "finetune"]
THESIS_ROWS += [
    f"{method}{strategy}" for strategy in ("-Literal", "-Greedy", "") for method in ("search", "pstl")
]
SEARCHES = [
    [],
    [
        "--search=Greedy",
        "--search.scale_output=true",
        "--methods=[search,pstl]",
        "--strategies=[Greedy,Subspace]",
    ],
]


def script(name, *arguments):
    """Run a benchmark that prints its own tables. A missed target is no reason to stop."""
    subprocess.run([sys.executable, Path(__file__).with_name(name), *map(str, arguments)], check=False)


def chips(seeds, options):
    print(
        "Tables 5.1 and 5.2, Figure 5.1: one run per pair of designs, 900 episodes a method, no polish.",
        flush=True,
    )
    script("chips.py", "table", *options)


def health(seeds, options):
    print(f"Tables 5.3 and 5.4: the thesis's LSTM on tcga_brca, {seeds} seeds.", flush=True)
    for folder, search in zip(("health", "health_scaled"), SEARCHES, strict=True):
        script(
            "health.py", "thesis", f"--seeds={seeds}", f"--output=runs/benchmarks/{folder}", *search, *options
        )


def image_table(seeds, options):
    print(
        f"Table 5.5: limited over {seeds} seeds; enough on one seed, reduced to {images.ENOUGH_IMAGES} "
        f"images a side and {images.ENOUGH_EPOCHS} epochs. Literal is Greedy without the output scaling.",
        flush=True,
    )
    columns = {
        f"{pair}{end}": range(count) for pair in images.PAIRS for end, count in (("_enough", 1), ("", seeds))
    }
    for task, task_seeds in columns.items():
        for seed in task_seeds:
            for row in THESIS_ROWS:
                images.run(task, row, seed, options)
    print("\n| accuracy, % |", " | ".join(columns), "|\n" + "| --- " * (len(columns) + 1) + "|")
    for row in THESIS_ROWS:
        cells = (
            images.finished(images.OUTPUT / task, row, task_seeds) for task, task_seeds in columns.items()
        )
        print(
            f"| {row} |",
            " | ".join(f"{100 * fmean(run['test_full'] for run in runs):.1f}" for runs in cells),
            "|",
        )


def stochasticnet(seeds, options):
    print(f"StochasticNet: configs/stochasticnet.yaml, {seeds} seeds.", flush=True)
    script("stochasticnet.py", f"--seeds={seeds}", *options)


if __name__ == "__main__":
    parts = {"chips": chips, "health": health, "images": image_table, "stochasticnet": stochasticnet}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="part")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}. Choose from {', '.join(parts)}.")
    for part in arguments.parts:
        parts[part](arguments.seeds, options)
