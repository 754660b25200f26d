"""What users call, beside the bare work that it wraps. Time it on an idle machine. Linux only.

    python benchmarks/commands.py growth [--domains ...]   # each command on an input, and on ten times that
    python benchmarks/commands.py peers                    # predict against timm, finetune against a Trainer
    python benchmarks/commands.py demo --released FOLDER   # make demo against a checkout of another release
    python benchmarks/commands.py configs [--configs ...]  # each shipped config's time, memory and score

growth and peers leave start-up aside: each case is forked from a process that has done the imports.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import records
import timm
import torch
from PIL import Image
from pretrained import RESNET
from records import show
from sklearn.linear_model import RidgeCV
from starting_points import QUIET
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import pstl_lightning as pstl
from pstl_lightning import cli
from pstl_lightning.datamodules.health.simulated import simulate
from pstl_lightning.files import find_data
from pstl_lightning.placement import load_design
from pstl_lightning.placement.placer import CONTROLS, Placer
from pstl_lightning.placement.placers.annealing import polish
from pstl_lightning.transfer import experiment, inference  # noqa: F401

sys.path.append(str(records.ROOT))
from tests.chip_samples import sample

DEMO = ["compare", "--methods=[zero_shot,finetune,search]", "--strategies=[Subspace]"]


def forked(work):
    """Return the seconds and the peak GiB of ``work`` in a process of its own."""
    sys.stdout.flush()
    started = time.perf_counter()
    if not (child := os.fork()):
        try:
            with redirect_stdout(sys.stderr):
                work()
            os._exit(0)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise SystemExit("A case failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def call(*arguments):
    return partial(cli.main, [*map(str, arguments), "--trainer.accelerator=cpu"])


def photographs(folder, count, size):
    """Write CIFAR-10 images as JPEG files of this size, in a folder per class."""
    with np.load(find_data("images/cifar10-train.npz", "PSTL_DATA")) as data:
        images, labels = data["images"], data["labels"]
    for index in np.random.default_rng(0).choice(len(images), count, replace=False):
        (folder / f"class{labels[index]}").mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(images[index]).resize(size, Image.Resampling.BILINEAR)
        picture.save(folder / f"class{labels[index]}" / f"{index}.jpg", quality=92)
    return folder


def timm_loop(folder, size=None):
    network = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(network) | (
        {"input_size": (3, size, size)} if size else {}
    )
    with torch.inference_mode():
        for images, _ in DataLoader(ImageFolder(folder, timm.data.create_transform(**settings)), 32):
            network(images).softmax(1).max(1)


def with_callback(module, data):
    trainer = pl.Trainer(callbacks=[pstl.ParameterSearch()], max_epochs=5, accelerator="cpu", **QUIET)
    trainer.fit(module(), data())


def images(home, scale):
    folder = photographs(home / "photos", 200 * scale, (128, 96))
    model = {"backbone": RESNET, "image_size": 64}
    data = {"data_dir": str(folder), "split": "enough"}
    return ("ImageClassifier", model), ("ImageFolderDataModule", data), partial(timm_loop, folder, 64), {}


def health(home, scale):
    for name, table in simulate(300 * scale, 2000).items():
        table.round(3).to_csv(home / f"{name}.csv")

    def ridge():
        betas, outcomes = (
            pd.read_csv(home / f"{name}.csv", index_col=0) for name in ("methylation", "outcomes")
        )
        RidgeCV().fit(betas.T, outcomes)

    def data(name):
        files = {"features": str(home / f"{name}.csv"), "outcomes": str(home / "outcomes.csv")}
        return "HealthDataModule", files | {"split": "enough"}

    return ("OutcomeRegressor", {}), data("methylation"), ridge, {"source": data("survey")}


def chips(home, scale):
    side, cells = 200 * scale**0.5, round(16 * scale**0.5)
    canvas = {"width": side, "height": side, "columns": cells, "rows": cells}
    for name, seed in (("source", 0), ("target", 1)):
        sample(seed, 30 * scale, 120 * scale, nets=600 * scale, **canvas).write(home / name)

    def bare():
        placer = Placer(load_design(home / "target"))
        guide = placer.electrostatic.start_up(0)
        played = [placer.rollout(guide, np.zeros((len(guide), len(CONTROLS))), seed) for seed in range(100)]
        polish(placer.design, played[0].position, 200, [0, 1], 2)

    model = {"episodes": 100, "source_episodes": 40, "start_ups": 4, "polish": 200}
    source, target = (("NetlistDataModule", {"designs": str(home / name)}) for name in ("source", "target"))
    return ("MacroPlacer", model), target, bare, {"source": source}


def cases(domain, home, scale):
    """Return each case's work, in an order in which it can run."""
    model, data, bare, more = domain(home, scale)
    parts = {"model": model, "data": data, **more}
    settings = {key: {"class_path": name, "init_args": own} for key, (name, own) in parts.items()}
    (home / "task.yaml").write_text(json.dumps(settings | {"trainer": {"max_epochs": 3}}))
    config = f"--config={home}/task.yaml"
    stored, methods = [config, f"--ckpt_path={home}/fit/model.ckpt"], "--methods=[zero_shot,finetune]"
    found = {
        "bare work": bare,
        "fit": call("fit", config, "--method=search", f"--output={home}/fit"),
        "compare": call(
            "compare", config, methods, "--seeds=1", "--trainer.max_epochs=1", f"--output={home}/all"
        ),
        "validate": call("validate", *stored),
        "test": call("test", *stored),
        "predict": call("predict", *stored, f"--output={home}/predictions.csv"),
        "export": call("export", *stored, f"--output={home}/weights.safetensors"),
        "callback": partial(
            with_callback, *(partial(getattr(pstl, name), **own) for name, own in (model, data))
        ),
    }
    if domain is chips:
        files = [f"{home}/target/netlist.pb.txt", f"{home}/target/initial.plc"]
        found["score"] = partial(cli.main, ["score", *files])
    return found


def growth(given, home):
    rows = [["Domain", "Call", "Seconds", "At ten times", "Ratio", "GiB", "At ten times"]]
    for domain in (own for own in (images, health, chips) if own.__name__ in given.domains):
        found = []
        for scale in (1, 10):
            (folder := home / f"{domain.__name__}{scale}").mkdir()
            found.append({name: forked(work) for name, work in cases(domain, folder, scale).items()})
        for name in found[0]:
            (seconds, peak), (more_seconds, higher) = (own[name] for own in found)
            figures = seconds, more_seconds, more_seconds / seconds, peak, higher
            rows.append([domain.__name__, name, *(f"{figure:.1f}" for figure in figures)])
    show("Bare work: a timm loop, a ridge regression, and 100 episodes with their polish", rows)


class PlainClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True, num_classes=10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def peers(given, home):
    many, few = photographs(home / "many", 2000, (640, 480)), photographs(home / "few", 500, (128, 96))
    task = ["--model=ImageClassifier", f"--model.backbone={RESNET}", "--data=ImageFolderDataModule"]
    task += [f"--data.data_dir={few}", "--data.train_size=400"]
    tuning = [
        "--method=finetune",
        "--model.learning_rate=1e-3",
        "--model.image_size=96",
        "--trainer.max_epochs=8",
    ]
    forked(call("fit", *task, "--method=search", "--data.train_size=40", f"--output={home}/fit"))
    predict = call(
        "predict",
        *task,
        f"--ckpt_path={home}/fit/model.ckpt",
        f"--data.predict_dir={many}",
        f"--output={home}/all.csv",
    )

    def plain_fit():
        warp = transforms.RandomAffine(12, (0.08, 0.08), (0.85, 1.15), 8)
        resized = [transforms.Resize((96, 96)), warp, transforms.ToTensor()]
        parts = torch.utils.data.random_split(ImageFolder(few, transforms.Compose(resized)), [360, 40, 100])
        loaders = DataLoader(parts[0], 32, shuffle=True), DataLoader(parts[1], 32)
        pl.Trainer(max_epochs=8, accelerator="cpu", **QUIET).fit(PlainClassifier(), *loaders)

    pairs = {
        "predict, 2,000 photographs of 640 x 480": (predict, partial(timm_loop, many)),
        "finetune, a whole fit of 8 epochs": (
            call("fit", *task, *tuning, f"--output={home}/tuned"),
            plain_fit,
        ),
    }
    rows = [["Call", "Seconds", "The plain code's", "Ratio"]]
    for name, pair in pairs.items():
        ours, plain = (forked(work)[0] for work in pair)
        rows.append([name, f"{ours:.1f}", f"{plain:.1f}", f"{ours / plain:.2f}"])
    show("ResNet-18", rows)


def demo(given, home):
    """The commands take turns, since a machine's speed drifts."""
    commands = {"make demo": (records.ROOT, ["--jobs=2"]), "with one job": (records.ROOT, [])}
    commands |= {"released": (given.released, [])} if given.released else {}
    runs = []
    for _, (name, (root, more)) in product(range(3), commands.items()):
        found = records.command([*DEMO, *more], root=root)
        runs += [run | {"code": name, "all": found["seconds"]} for run in found["runs"]]
    rows = [["Code", "Seconds, each time", "finetune", "search", "finetune's accuracy", "search's"]]
    for code, own in pd.DataFrame(runs).groupby("code"):
        means = own.groupby("method")[["seconds", "test_full"]].mean().loc[["finetune", "search"]]
        each = ", ".join(f"{seconds:.1f}" for seconds in own["all"].unique())
        rows.append([code, each, *(f"{figure:.3f}" for figure in means.T.to_numpy().ravel())])
    show("make demo", rows)


def configs(given, home):
    path = records.RESULTS / "configs.jsonl"

    def measure(config):
        found = records.command(["fit", f"--config=configs/{config}"], given.threads)
        [run] = found.pop("runs")
        return found | {"method": run["method"], "score": round(run["test_full"], 4)}

    for config in given.configs:
        records.record(path, {"config": config, "threads": given.threads}, partial(measure, config))
    rows = [
        [f"`{run.config}`", f"`{run.method}`", f"{run.seconds:.0f}", f"{run.gib:.1f}", f"{run.score:.3f}"]
        for run in records.newest(path, "config").itertuples()
    ]
    show("fit", [["Config", "Method", "Seconds", "GiB", "Score"], *rows])


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (growth, peers, demo, configs)}
    folder = records.ROOT / "configs"
    shipped = ["quickstart.yaml", *sorted(str(path.relative_to(folder)) for path in folder.glob("*/*.yaml"))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--domains", nargs="+", default=["images", "health", "chips"])
    parser.add_argument("--released", type=Path)
    parser.add_argument("--threads", type=int, default=2, help="for configs")
    parser.add_argument(
        "--configs", nargs="*", default=[it for it in shipped if Path(it).stem not in ("thesis", "folder")]
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        suites[arguments.suite](arguments, Path(scratch))
