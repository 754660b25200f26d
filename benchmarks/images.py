"""Accuracy of each method on the image tasks, paired by seed against tuned fine-tuning.

    python benchmarks/images.py [--tasks ...] [--rows ...] [--seeds 10] [fit options]

Each row of each seed is one `fit`. The same code and options skip finished ones, and a seed's rows share one
source model. Several `--shard`s can run at once; each prints all that has finished. A row's suffix names
its strategy: none is Subspace, and Literal is Greedy without the output scaling.
"""

import argparse
import json
from pathlib import Path

from filelock import FileLock
from records import run_folder

from pstl_lightning import cli
from pstl_lightning.transfer.comparison import Comparison

OUTPUT = Path("runs/benchmarks/images")
CONFIGS = Path(__file__).parents[1] / "configs" / "images"
TASKS = ["mnist_usps", "usps_mnist", "cifar10_stl10", "stl10_cifar10", "mnist_usps_50"]
UNSEEN = ["eurosat", "trashnet", "elpv"]
"""Folders that no default for CifarNet was chosen on, as targets of CIFAR-10."""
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


def place_of(task, options=(), output=OUTPUT):
    return run_folder(output, options) / task


def run(task, row, seed, options=(), output=OUTPUT):
    pair = task.removesuffix("_enough")
    # Training on all of MNIST takes minutes, so there the seeds share a source and differ in their labels.
    source_seed = seed // 100 * 100 if task == "mnist_usps_50" else seed
    place, options = place_of(task, options, output), [*ENOUGH * (pair != task), *options]
    if task in UNSEEN:
        folder = ["--data=ImageFolderDataModule", f"--data.data_dir=images/{task}", "--data.flip=true"]
        pair, options = "cifar10_stl10", [*folder, *options]
    fit_from_source(CONFIGS / f"{pair}.yaml", row, seed, place, options, source_seed)


def finished(place, row, seeds):
    """Return a row's entries of `results.json`, for those of the seeds that are done."""
    paths = [place / str(seed) / row / "results.json" for seed in seeds]
    runs = [json.loads(path.read_text())["runs"][0] for path in paths if path.exists()]
    return [run | {"strategy": row.partition("-")[2] or run["strategy"]} for run in runs]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS + UNSEEN + [f"{pair}_enough" for pair in PAIRS], default=TASKS
    )
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["finetune", "search", "pstl"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed; develop on 100 and up")
    parser.add_argument("--shard", default="0/1", help="K/N runs every Nth seed of the tasks, from the Kth")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    arguments, options = parser.parse_known_args()
    shard, shards = map(int, arguments.shard.split("/"))
    seeds = range(arguments.first, arguments.first + arguments.seeds)

    for task, seed in [(task, seed) for task in arguments.tasks for seed in seeds][shard::shards]:
        for row in arguments.rows:
            run(task, row, seed, options, arguments.output)
    for task in arguments.tasks:
        place = place_of(task, options, arguments.output)
        if runs := [entry for row in ROWS for entry in finished(place, row, seeds)]:
            print(f"\n{task}\n{Comparison('accuracy', 'max', runs).as_text()}")


if __name__ == "__main__":
    main()
