"""Accuracy of each method on the image tasks, paired by seed against tuned fine-tuning.

    python benchmarks/images.py [--tasks ...] [--rows ...] [--seeds 10] [--figure PNG] [fit options]

Each row of each seed is one `fit`. Finished ones are kept and skipped, and a seed's rows share one source
model. Several `--shard`s can run at once; each prints all that has finished. A row's suffix names
its strategy: none is Subspace, and Literal is Greedy without the output scaling.
"""

import argparse
import json
from pathlib import Path

from filelock import FileLock
from matplotlib.figure import Figure

from pstl_lightning import cli
from pstl_lightning.transfer.comparison import Comparison
from pstl_lightning.transfer.methods import Row

OUTPUT = Path("runs/benchmarks/images")
CONFIGS = Path(__file__).parents[1] / "configs" / "images"
TITLES = {
    "mnist_usps": "MNIST > USPS",
    "usps_mnist": "USPS > MNIST",
    "cifar10_stl10": "CIFAR-10 > STL-10",
    "stl10_cifar10": "STL-10 > CIFAR-10",
    "mnist_usps_50": "All of MNIST > 50 USPS",
    "resnet18_stl10": "ResNet-18 > STL-10",
}
TASKS = list(TITLES)
PAIRS = TASKS[:4]
ENOUGH_IMAGES, ENOUGH_EPOCHS = 2000, 5
"""The reduced budget of the tasks named <pair>_enough."""
ENOUGH = [f"--trainer.max_epochs={ENOUGH_EPOCHS}", "--model.learning_rate=0.001"] + [
    f"--{side}.{option}"
    for side in ("source", "data")
    for option in ("split=enough", f"train_size={ENOUGH_IMAGES}")
]
STRATEGIES = {
    "": [],
    "Greedy": ["--search=Greedy"],
    "Literal": ["--search=Greedy", "--search.scale_output=false"],
}
ROWS = ["zero_shot", "scratch", "finetune", "linear_probe", "lp_ft"]
ROWS += [f"{method}-{strategy}".rstrip("-") for strategy in STRATEGIES for method in ("search", "pstl")]


def fit(config, row, seed, folder, options=()):
    """Run one row, unless it is finished."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "report.html").exists():
            method, _, strategy = row.partition("-")
            arguments = [
                f"--method={method}",
                f"--seed_everything={seed}",
                f"--output={folder}",
                "--resume=true",
            ]
            cli.main(["fit", f"--config={config}", *arguments, *STRATEGIES[strategy], *options])


def fit_from_source(config, row, seed, place, options=(), source_seed=None):
    """Run one row in ``place``, from the source model that `zero_shot` trains there."""
    source_seed = seed if source_seed is None else source_seed
    source = place / str(source_seed) / "zero_shot"
    fit(config, "zero_shot", source_seed, source, options)
    given = [f"--source_weights={path}" for path in source.glob("seed*/source/model.ckpt")]
    fit(config, row, seed, place / str(seed) / row, [*options, *given])


def run(task, row, seed, options=(), output=OUTPUT):
    pair = task.removesuffix("_enough")
    # Training on all of MNIST takes minutes, so there the seeds share a source and differ in their labels.
    source_seed = seed // 100 * 100 if task == "mnist_usps_50" else seed
    options = [*ENOUGH * (pair != task), *options]
    fit_from_source(CONFIGS / f"{pair}.yaml", row, seed, output / task, options, source_seed)


def finished(place, row, seeds):
    """Return a row's entries of `results.json`, for those of the seeds that are done."""
    paths = [place / str(seed) / row / "results.json" for seed in seeds]
    runs = [json.loads(path.read_text())["runs"][0] for path in paths if path.exists()]
    return [run | {"strategy": row.partition("-")[2] or run["strategy"]} for run in runs]


def draw(comparisons, path):
    """Draw the search's lead over fine-tuning on each task: every seed, and the mean with its interval."""
    figure = Figure(figsize=(7, 1.1 + 0.42 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for place, comparison in enumerate(comparisons.values()):
        line = next(line for line in comparison.lines if line.row == Row("search", "Subspace"))
        tuned = comparison.reference.runs
        leads = [100 * (line.runs[s]["test_full"] - tuned[s]["test_full"]) for s in line.runs.keys() & tuned]
        seeds = axes.scatter(leads, [place + 0.22] * len(leads), 12, "tab:gray", alpha=0.6, linewidths=0)
        mean, margin = 100 * line.difference.mean, 100 * (line.difference.margin or 0)
        bar = axes.errorbar(mean, place - 0.05, xerr=margin, fmt="o", color="tab:blue", capsize=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(comparisons)), [TITLES.get(task, task) for task in comparisons])
    axes.set(xlabel="Search minus tuned fine-tuning, in points of accuracy", ylim=(place + 0.6, -0.6))
    axes.legend([seeds, bar], ["a seed", "mean, 95% interval"], frameon=False, loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS + [f"{pair}_enough" for pair in PAIRS], default=TASKS
    )
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["finetune", "search", "pstl"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed; develop on 100 and up")
    parser.add_argument("--shard", default="0/1", help="K/N runs every Nth seed of the tasks, from the Kth")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    parser.add_argument("--figure", type=Path, help="where to draw search against finetune")
    arguments, options = parser.parse_known_args()
    shard, shards = map(int, arguments.shard.split("/"))
    seeds = range(arguments.first, arguments.first + arguments.seeds)

    for task, seed in [(task, seed) for task in arguments.tasks for seed in seeds][shard::shards]:
        for row in arguments.rows:
            run(task, row, seed, options, arguments.output)
    comparisons = {}
    for task in arguments.tasks:
        if runs := [entry for row in ROWS for entry in finished(arguments.output / task, row, seeds)]:
            comparisons[task] = Comparison("accuracy", "max", runs)
            print(f"\n{task}\n{comparisons[task].as_text()}")
    if arguments.figure:
        draw(comparisons, arguments.figure)


if __name__ == "__main__":
    main()
