"""Each method on pretrained networks, on four image sets and four text sets.

    python benchmarks/pretrained.py [--tasks ...] [--methods ...] [--seeds ...] [--labels 400]

Each result is added to results/pretrained.jsonl with its commit, and a second call goes on where the first
stopped. The tables take the newest result of each case, so `--methods` with no names only prints them.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import records

IMAGES = ["eurosat", "trashnet", "elpv", "stl10"]
TEXTS = {"trec": 6, "sst2": 2, "subj": 2, "banking77": 77}
RESNET, PIXELS = "timm/resnet18.a1_in1k", 96
METHODS = ["finetune", "lp_ft", "linear_probe", "search"]


def task_options(task, labels, backbone=RESNET, pixels=PIXELS):
    if task in TEXTS:
        model = ["--model=text_task.TextTask", f"--model.classes={TEXTS[task]}"]
        return [*model, "--data=text_task.TextData", f"--data.name={task}", f"--data.labels={labels}"]
    model = ["--model=ImageClassifier", f"--model.backbone={backbone}", f"--model.image_size={pixels}"]
    data = ["--data=ImageFolderDataModule", f"--data.data_dir=images/{task}"]
    data = ["--data=STL10DataModule"] if task == "stl10" else data
    return [*model, *data, "--data.flip=true", f"--data.train_size={labels}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=[*IMAGES, *TEXTS])
    parser.add_argument("--methods", nargs="*", default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--labels", type=int, default=400)
    parser.add_argument("--backbone", default=RESNET, help="for the images")
    parser.add_argument("--pixels", type=int, default=PIXELS)
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--results", type=Path, default=records.RESULTS / "pretrained.jsonl")
    given = parser.parse_args()
    setting = {name: getattr(given, name) for name in ("labels", "backbone", "pixels", "precision")}
    for seed, task, method in product(given.seeds, given.tasks, given.methods):
        options = task_options(task, given.labels, given.backbone, given.pixels)
        options += [f"--method={method}", f"--seed_everything={seed}"]
        options += [f"--trainer.precision={given.precision}"]
        case = {"task": task, "method": method, "seed": seed, **setting}
        records.record(given.results, case, partial(records.fit, options))


if __name__ == "__main__":
    main()
