"""Regenerate the thesis's Tables 5.1 to 5.5 and Figure 5.1, and the StochasticNet result.

    python benchmarks/papers.py [chips health images stochasticnet] [--seeds 1] [fit options]

Run it again to resume. It states each part's budget as it goes; docs/benchmarks.md has the published figures.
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
HEALTH_SEARCHES = {
    "health": [],
    "health_scaled": [
        "--search=Greedy",
        "--search.scale_output=true",
        "--methods=[search,pstl]",
        "--strategies=[Greedy,Subspace]",
    ],
}
HEALTH_BUDGET = ["--trainer.max_epochs=20"]


def script(name, *arguments):
    """Run a benchmark that prints its own tables."""
    subprocess.run([sys.executable, Path(__file__).with_name(name), *map(str, arguments)], check=True)


def chips(seeds, options):
    print("Tables 5.1 and 5.2: a run per pair of designs. Figure 5.1: the thesis's policy.", flush=True)
    script("chip_transfer.py", "pairs")
    script("thesis_policy.py", *options)


def health(seeds, options):
    print(f"Tables 5.3 and 5.4: the thesis's LSTM on tcga_brca, --seeds={seeds}", *HEALTH_BUDGET, flush=True)
    for folder, search in HEALTH_SEARCHES.items():
        output = f"--output=runs/benchmarks/{folder}"
        script("health.py", "thesis", f"--seeds={seeds}", output, *search, *HEALTH_BUDGET, *options)


def image_table(seeds, options):
    print(
        f"Table 5.5, --seeds={seeds}: enough is reduced to {images.ENOUGH_IMAGES} images a side and "
        f"{images.ENOUGH_EPOCHS} epochs at one rate. Literal is Greedy without the output scaling.",
        flush=True,
    )
    tasks = [f"{pair}{end}" for pair in reversed(images.PAIRS) for end in ("_enough", "")]
    for task in tasks:
        for seed in range(seeds):
            for row in THESIS_ROWS:
                images.run(task, row, seed, options)
    print("\n| accuracy, % |", " | ".join(tasks), "|\n" + "| --- " * (len(tasks) + 1) + "|")
    for row in THESIS_ROWS:
        cells = (images.finished(images.place_of(task, options), row, range(seeds)) for task in tasks)
        means = (100 * fmean(run["test_full"] for run in runs) for runs in cells)
        print(f"| {row} |", " | ".join(f"{mean:.1f}" for mean in means), "|")


def stochasticnet(seeds, options):
    print("StochasticNet: configs/stochasticnet.yaml, 3 seeds.", flush=True)
    script("stochasticnet.py", *options)


if __name__ == "__main__":
    parts = {"chips": chips, "health": health, "images": image_table, "stochasticnet": stochasticnet}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="part")
    parser.add_argument("--seeds", type=int, default=1, help="for health and images")
    arguments, options = parser.parse_known_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}. Choose from {', '.join(parts)}.")
    for part in arguments.parts:
        parts[part](arguments.seeds, options)
