"""Accuracy of each method on the image tasks, paired by seed against tuned fine-tuning.

    python benchmarks/images.py [--tasks ...] [--rows ...] [--seeds 10] [--shard 0/2] [fit options]

Each row of each seed is one `fit`. Finished ones are kept and skipped, and a seed's rows share one source
model. Several shards can run at once; each prints the table of all that has finished.
"""

import argparse
import json
from pathlib import Path

from pstl_lightning import cli
from pstl_lightning.transfer.comparison import Comparison

CONFIGS = Path(__file__).parents[1] / "configs" / "images"
PAIRS = ["mnist_usps", "usps_mnist", "cifar10_stl10", "stl10_cifar10"]
TASKS = [*PAIRS, "mnist_usps_50", "resnet18_stl10"]
ROWS = [
    "zero_shot",
    "scratch",
    "finetune",
    "linear_probe",
    "lp_ft",
    "search",
    "pstl",
    "search-Greedy",
    "pstl-Greedy",
]


def fit(task, row, seed, folder, options):
    if not (folder / "report.html").exists():
        method, _, strategy = row.partition("-")
        arguments = [f"--method={method}", f"--seed_everything={seed}", f"--output={folder}", "--resume=true"]
        arguments += [f"--search={strategy}"] if strategy else []
        cli.main(["fit", f"--config={CONFIGS / task}.yaml", *arguments, *options])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=ROWS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed; develop on 100 and up")
    parser.add_argument("--shard", default="0/1", help="K/N runs every Nth seed of the tasks, from the Kth")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/images"))
    arguments, options = parser.parse_known_args()
    shard, shards = map(int, arguments.shard.split("/"))
    seeds = range(arguments.first, arguments.first + arguments.seeds)

    for task, seed in [(task, seed) for task in arguments.tasks for seed in seeds][shard::shards]:
        # Training on all of MNIST takes minutes, so there the seeds share a source and differ in their labels.
        source_seed = arguments.first if task == "mnist_usps_50" else seed
        source = arguments.output / task / str(source_seed) / "zero_shot"
        for row in arguments.rows:
            fit(task, "zero_shot", source_seed, source, options)
            given = [f"--source_weights={path}" for path in source.glob("seed*/source/model.ckpt")]
            fit(task, row, seed, arguments.output / task / str(seed) / row, [*options, *given])

    for task in arguments.tasks:
        paths = [arguments.output / task / str(seed) / row / "results.json" for row in ROWS for seed in seeds]
        if runs := [json.loads(path.read_text())["runs"][0] for path in paths if path.exists()]:
            print(f"\n{task}\n{Comparison('accuracy', 'max', runs).as_text()}")


if __name__ == "__main__":
    main()
