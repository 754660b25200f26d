"""Each method on pretrained networks: four image sets and four text sets."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from pstl_lightning import cli

IMAGES = ["eurosat", "trashnet", "elpv", "stl10"]
TEXTS = {"trec": 6, "sst2": 2, "subj": 2, "banking77": 77}
ROOT = Path(__file__).parents[1]


def task_options(task, labels, backbone):
    if task in TEXTS:
        model = ["--model=text_task.TextTask", f"--model.classes={TEXTS[task]}"]
        return [*model, "--data=text_task.TextData", f"--data.name={task}", f"--data.labels={labels}"]
    model = ["--model=ImageClassifier", f"--model.backbone={backbone}", "--model.image_size=96"]
    data = ["--data=ImageFolderDataModule", f"--data.data_dir=images/{task}"]
    data = ["--data=STL10DataModule"] if task == "stl10" else data
    return [*model, *data, "--data.flip=true", f"--data.train_size={labels}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=[*IMAGES, *TEXTS])
    parser.add_argument("--methods", nargs="+", default=["finetune", "lp_ft"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--labels", type=int, default=400)
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    parser.add_argument("--precision", default="bf16-mixed")
    parser.add_argument("--results", type=Path, required=True)
    given = parser.parse_args()
    commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    for seed in given.seeds:
        for task in given.tasks:
            for method in given.methods:
                case = {"task": task, "method": method, "seed": seed, "labels": given.labels}
                case |= {"precision": given.precision, "commit": commit}
                lines = given.results.read_text().splitlines() if given.results.exists() else []
                if any(case.items() <= json.loads(line).items() for line in lines):
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    options = [f"--method={method}", f"--seed_everything={seed}", f"--output={folder}"]
                    options += [
                        f"--trainer.precision={given.precision}",
                        "--trainer.enable_checkpointing=false",
                    ]
                    started = time.process_time(), time.perf_counter()
                    cli.main(["fit", *task_options(task, given.labels, given.backbone), *options])
                    share = (time.process_time() - started[0]) / (time.perf_counter() - started[1])
                    run = json.loads(Path(folder, "results.json").read_text())["runs"][0]
                case |= {key: run.get(key) for key in ("test_full", "seconds", "learning_rate")}
                with given.results.open("a") as file:
                    print(json.dumps(case | {"cpu_share": round(share, 2)}), file=file)


if __name__ == "__main__":
    main()
