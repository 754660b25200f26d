"""Macro-F1 on imbalanced images: a search on it, against one on cross-entropy and weighted fine-tuning.

    python benchmarks/imbalanced.py [--tasks ...] [--rows ...] [--seeds ...]

elpv is as published. The other tasks are thinned, in training and test, until the last class has a tenth of
the first one's images. Results are added to results/imbalanced.jsonl, as in pretrained.py.
"""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import records
from pretrained import IMAGES, task_options

from pstl_lightning.files import find_data

ROWS = {
    "cross-entropy": ["--method=search", "--metric=f1"],
    "f1": ["--method=search", "--model.metric=f1"],
    "finetune": ["--method=finetune", "--model.metric=f1", "--model.class_weights=balanced"],
}
RAREST, MOST_TESTED = 0.1, 300
RESULTS = records.RESULTS / "imbalanced.jsonl"


def thinned(classes):
    """Keep the first of each class's samples, and fewer with each class."""
    shares = np.geomspace(1, RAREST, len(classes))
    return [own[: round(share * len(own))] for own, share in zip(classes, shares, strict=True)]


def thin(task, folder):
    """Write the thinned task to ``folder``, and return the options that read it."""
    if task == "stl10":
        for part in ("train", "test"):
            data = np.load(find_data(f"images/stl10-{part}.npz", "task"))
            classes = [np.flatnonzero(data["labels"] == label)[:MOST_TESTED] for label in range(10)]
            kept = np.concatenate(thinned(classes))
            np.savez(folder / f"{part}.npz", images=data["images"][kept], labels=data["labels"][kept])
        return [
            "--data=ArrayDataModule",
            *(f"--data.{part}={folder / part}.npz" for part in ("train", "test")),
        ]
    root = find_data(f"images/{task}", "task")
    for part in ("train", "test"):
        for files in thinned([sorted(own.iterdir()) for own in sorted((root / part).iterdir())]):
            (folder / files[0].parent.relative_to(root)).mkdir(parents=True)
            for file in files:
                (folder / file.relative_to(root)).symlink_to(file)
    return ["--data=ImageFolderDataModule", f"--data.data_dir={folder}"]


def measure(task, row, seed):
    with tempfile.TemporaryDirectory() as folder:
        options = task_options(task, 400, data=None if task == "elpv" else thin(task, Path(folder)))
        return records.fit(
            [*options, *ROWS[row], f"--seed_everything={seed}", "--trainer.precision=bf16-mixed"]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=IMAGES, default=IMAGES)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["cross-entropy", "f1"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    for seed, task, row in product(given.seeds, given.tasks, given.rows):
        records.record(
            given.results, {"task": task, "row": row, "seed": seed}, partial(measure, task, row, seed)
        )

    results = records.newest(given.results, "task", "row", "seed")
    table = results.pivot(index=["task", "seed"], columns="row", values=["score", "seconds"])
    scores, seconds = (table[key].reindex(columns=list(ROWS)) for key in ("score", "seconds"))
    rows = [["Task", *ROWS, "f1 minus cross-entropy", "f1 minus finetune", "f1's extra time"]]
    for task, own in scores.groupby("task"):
        leads = [records.spread(own["f1"] - own[other], "+") for other in ("cross-entropy", "finetune")]
        extra = seconds.loc[task, "f1"].mean() / seconds.loc[task, "cross-entropy"].mean() - 1
        rows.append([task, *(records.spread(own[row]) for row in ROWS), *leads, f"{extra:+.0%}"])
    records.show("Macro-F1, in percent", rows)
    print(f"\nMean lead over cross-entropy: {100 * (scores['f1'] - scores['cross-entropy']).mean():+.1f}")


if __name__ == "__main__":
    main()
