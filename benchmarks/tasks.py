"""Several labels a sample, and numbers: the search against the baselines, with up to 400 labels.

    python benchmarks/tasks.py [--tasks ...] [--methods ...] [--seeds ...]

goemotions is scored by micro-F1. stsb and the platelets of bccd, which has 205 training images, are scored by
the mean absolute error. Results are added to results/tasks.jsonl, and those that this code has made are kept.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import records

from pstl_lightning.files import find_data

METHODS = ["search", "linear_probe", "finetune", "lp_ft"]
METRICS = {"goemotions": "micro-F1", "stsb": "MAE", "bccd": "MAE"}
RESULTS = records.RESULTS / "tasks.jsonl"


def task_options(task):
    if task == "bccd":
        return [
            f"--config={records.ROOT / 'configs/images/folder.yaml'}",
            "--model=ImageRegressor",
            f"--data.data_dir={find_data('images/bccd', 'task')}",
            "--data.label_column=platelets",
        ]
    own = {
        "goemotions": ["--data.label_column=labels", "--data.label_separator=;"],
        "stsb": ["--model=TextRegressor", "--data.label_column=score", "--data.text_column=[text,text_pair]"],
    }
    files = [f"--data.{part}={find_data(f'text/{task}/{part}.csv', 'task')}" for part in ("train", "test")]
    return [
        f"--config={records.ROOT / 'configs/texts/table.yaml'}",
        *files,
        "--data.split=limited",
        *own[task],
    ]


def show(path):
    found = records.newest(path, "task", "method", "seed").groupby(["task", "method"], sort=False)
    rows = [
        [task, method, METRICS[task], f"{own.score.mean():.3f}", str(len(own)), f"{own.seconds.mean():.0f}"]
        for (task, method), own in found
    ]
    records.show(
        "Means over seeds", [["Task", "Method", "Metric", "Score", "Seeds", "CPU seconds"], *sorted(rows)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS[:2])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3))
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    for seed, task, method in product(given.seeds, given.tasks, given.methods):
        options = [*task_options(task), f"--method={method}", f"--seed_everything={seed}"]
        case = {"task": task, "method": method, "seed": seed}
        records.record(given.results, case, partial(records.fit, options))
    show(given.results)


if __name__ == "__main__":
    main()
