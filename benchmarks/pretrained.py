"""Each method on pretrained networks, on four image sets and four text sets.

    python benchmarks/pretrained.py [--tasks ...] [--methods ...] [--seeds ...] [--labels 400] [--figure PNG]

Each result is added to results/pretrained.jsonl with its commit, and a second call goes on where the first
stopped. The tables take the newest result of each case, so `--methods` with no names only prints them.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import records
from matplotlib.figure import Figure
from text_draws import ENCODER, TEXTS

IMAGES = ["eurosat", "trashnet", "elpv", "stl10"]
RESNET, PIXELS = "timm/resnet18.a1_in1k", 96
METHODS = ["finetune", "lp_ft", "linear_probe", "search"]


def task_options(task, labels, backbone=RESNET, pixels=PIXELS, data=None, encoder=ENCODER):
    if task in TEXTS:
        model = ["--model=TextClassifier", f"--model.backbone={encoder}"]
        return [*model, "--data=text_draws.Drawn", f"--data.task={task}", f"--data.labels={labels}"]
    model = ["--model=ImageClassifier", f"--model.backbone={backbone}", f"--model.image_size={pixels}"]
    folder = ["--data=ImageFolderDataModule", f"--data.data_dir=images/{task}"]
    data = data or (["--data=STL10DataModule"] if task == "stl10" else folder)
    return [*model, *data, "--data.flip=true", f"--data.train_size={labels}"]


def tables(results, labels, backbone, encoder):
    """Print accuracy, time and calibration. Return each task's means, for the figure."""
    scores = results.pivot(index=["task", "seed"], columns="method", values="score")
    means = results.pivot_table(["score", "seconds", "ece"], "task", "method", sort=False)
    tasks = [task for task in [*IMAGES, *TEXTS] if task in means.index]
    methods = [method for method in [*reversed(METHODS), "setfit"] if method in scores]
    rivals = {"`linear_probe`": ["linear_probe"], "the better tuning": ["finetune", "lp_ft"]}
    leads = {}
    for name, own in rivals.items():
        if own := [method for method in own if method in scores and "search" in scores]:
            # A rival with fewer seeds is judged on those, since the search's lead is paired.
            gaps = scores[own].rsub(scores["search"], axis=0)
            best = gaps.groupby("task").mean().dropna(how="all").idxmin(axis=1)
            leads[name] = pd.concat({task: gaps.loc[task, best[task]] for task in best.index})
    rows = [["Task", *(f"`{method}`" for method in methods), *(f"Lead over {name}" for name in leads)]]
    for task in tasks:
        own = [records.spread(lead[task], "+") if task in lead else "" for lead in leads.values()]
        rows.append([task, *(records.spread(scores.loc[task, method]) for method in methods), *own])
    mean_leads = [f"{100 * lead.groupby(level=0).mean().mean():+.1f}" for lead in leads.values()]
    rows.append(
        ["mean", *(f"{100 * means['score', m].mean(skipna=False):.1f}" for m in methods), *mean_leads]
    )
    records.show(f"Accuracy with {labels} labels; images by {backbone}, texts by {encoder}", rows)
    for key, title, digits in (("seconds", "CPU seconds", 1), ("ece", "Calibration error", 3)):
        table = means[key].reindex(index=tasks, columns=methods)
        table.loc["mean"] = table.mean(skipna=False)
        cells = table.map(f"{{:.{digits}f}}".format).replace("nan", "").reset_index()
        records.show(title, [["Task", *methods], *cells.to_numpy().tolist()])
    print("\nCommits:", dict(results.groupby("method").commit.agg(lambda own: " ".join(own.unique()))))
    return means.loc[tasks]


def draw(means, path):
    figure = Figure(figsize=(8.5, 3.9), layout="constrained")
    accuracy, seconds = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    styles = {
        "linear_probe": ("linear probe", "s", "#9aa5b4"),
        "finetune": ("tuned fine-tuning", "D", "#e69f00"),
        "search": ("search", "o", "#0b62a4"),
    }
    for method, (label, marker, colour) in styles.items():
        accuracy.plot(100 * means["score", method], means.index, marker, color=colour, label=label)
        seconds.semilogx(means["seconds", method], means.index, marker, color=colour)
    accuracy.set_xlabel("test accuracy, %")
    accuracy.invert_yaxis()
    seconds.set_xlabel("seconds on one CPU core")
    seconds.xaxis.set_major_formatter("{x:g}")
    for axes in (accuracy, seconds):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", default=[*IMAGES, *TEXTS])
    parser.add_argument("--methods", nargs="*", default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--labels", type=int, default=400)
    parser.add_argument("--backbone", default=RESNET, help="for the images")
    parser.add_argument("--pixels", type=int, default=PIXELS)
    parser.add_argument("--encoder", default=ENCODER, help="for the texts")
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--results", type=Path, default=records.RESULTS / "pretrained.jsonl")
    parser.add_argument("--figure", type=Path, help="where to draw accuracy and time")
    given = parser.parse_args()
    setting = {name: getattr(given, name) for name in ("labels", "backbone", "pixels", "precision")}
    text_setting = {"labels": given.labels, "backbone": given.encoder, "precision": given.precision}
    for seed, task, method in product(given.seeds, given.tasks, given.methods):
        options = task_options(task, given.labels, given.backbone, given.pixels, encoder=given.encoder)
        options += [f"--method={method}", f"--seed_everything={seed}"]
        options += [f"--trainer.precision={given.precision}"]
        own = text_setting | {"pixels": None} if task in TEXTS else setting
        case = {"task": task, "method": method, "seed": seed, **own}
        records.record(given.results, case, partial(records.fit, options))
    results = records.newest(given.results, "task", "method", "seed", *setting)
    of_images, of_texts = ((results[list(it)] == pd.Series(it)).all(axis=1) for it in (setting, text_setting))
    results = results[of_texts.where(results.task.isin(TEXTS), of_images)]
    means = tables(results, given.labels, given.backbone, given.encoder)
    if given.figure:
        draw(means, given.figure)


if __name__ == "__main__":
    main()
