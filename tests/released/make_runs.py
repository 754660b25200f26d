"""Write a release's folder of archives: tiny runs on generated data, as that release stores them.

It needs the release's code: 79272ae for 0.1.0, and d5a7b38 for 0.2.0. From the repository's root::

    git worktree add ../released d5a7b38
    PYTHONPATH=../released:. python tests/released/make_runs.py 0.2.0

Each archive holds its data, a ``finished`` run, and the run's folder as a kill would have left it in each
stage: ``in_search`` and ``in_target``. That is after one epoch or generation. A search for taps has only one
generation, so its ``in_search`` holds nothing of it.

A domain's archive also has what ``test`` and ``predict`` made of the finished run. That of a user's own
module has a run of ``compare``, a Trainer's checkpoint after a search, and the outputs of each checkpoint.
"""

import contextlib
import io
import pkgutil
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

from pstl_lightning.cli import main
from tests.chip_samples import sample
from tests.health_samples import Study
from tests.released.small_backbones import small_backbones

LEFT_OUT = shutil.ignore_patterns("*.png", "*.html", ".lock", "metrics")
# Where each release keeps SafeCheckpointIO, and the limits on how often a stage saves.
HOMES = {
    "0.1.0": ("transfer.checkpoints", "callbacks.journal"),
    "0.2.0": ("transfer.storage.checkpoints", "callbacks.history"),
}


def part(name, **arguments):
    return {"class_path": name, "init_args": arguments}


def images():
    random = np.random.default_rng(0)
    for name, axis in (("source", 1), ("target", 2)):
        labels = np.arange(60) % 3
        pixels = random.integers(4, size=(60, 8, 8), dtype="u1") * 30
        np.moveaxis(pixels, axis, 1)[np.arange(60), 2 * labels + 1] = 255
        np.savez_compressed(f"{name}.npz", images=pixels, labels=labels)
    sizes = {"train_size": 40, "test_size": 10, "batch_size": 8}
    return {
        "model": part("ImageClassifier", image_size=8, learning_rates=[0.01]),
        "source": part("ArrayDataModule", train="source.npz", **sizes),
        "data": part("ArrayDataModule", train="target.npz", **sizes),
    }


def images_taps():
    return images() | {"model": part("ImageClassifier", image_size=8, learning_rates=[0.01], taps=True)}


def images_taps_groups():
    """The default method on a library's backbone, with two pictures of each object."""
    random = np.random.default_rng(0)
    objects = np.arange(120) // 2
    labels = objects % 3
    for name, first in (("source", 0), ("target", 1)):
        pixels = random.integers(4, size=(120, 16, 16, 3), dtype="u1") * 60
        pixels[np.arange(120), ..., (labels + first) % 3] += 40
        np.savez_compressed(f"{name}.npz", images=pixels, labels=labels, object=objects)
    backbone = {"backbone": "timm/resnet18", "pretrained": False, "image_size": 16}
    return {
        "model": part("ImageClassifier", **backbone, learning_rates=[0.01]),
        "source": part("ArrayDataModule", train="source.npz", train_size=40, batch_size=8),
        "data": part("ArrayDataModule", train="target.npz", train_size=80, test_size=10, group="object"),
        "method": "search",
    }


def health(**model):
    Study.simulate(".", subjects=40)
    return {
        "model": part("OutcomeRegressor", hidden_size=8, learning_rates=[0.01], **model),
        "source": part("HealthDataModule", features="survey.csv", outcomes="outcomes.csv"),
        "data": part("HealthDataModule", features="methylation.csv", outcomes="outcomes.csv"),
    }


def health_taps_groups():
    """Households of three subjects."""
    config = health()
    study = Study.simulate(".", subjects=90)
    study.outcomes["household"] = [f"house {at % 30}" for at in range(90)]
    study.save()
    config["data"]["init_args"]["group"] = "household"
    return config


def chips():
    for seed, name in enumerate(("source", "target")):
        sample(seed, hard=4, soft=4, ports=2, nets=16).write(Path(name))
    return {
        "model": part("MacroPlacer", episodes=150, source_episodes=12, start_ups=2, polish=5),
        "source": part("NetlistDataModule", designs="source", batch_size=4, test_episodes=2),
        "data": part("NetlistDataModule", designs="target", batch_size=4, test_episodes=2),
    }


def copy_run(name):
    if not Path(name).exists():
        shutil.copytree("run", name, ignore=LEFT_OUT)


@contextlib.contextmanager
def copying_each_stage(release):
    """Copy the folder ``run`` while each stage after the source is under way, and once it has finished."""
    checkpoints, history = (pkgutil.resolve_name(f"pstl_lightning.{home}") for home in HOMES[release])
    save = checkpoints.SafeCheckpointIO.save_checkpoint

    def save_and_copy(self, checkpoint, path, storage_options=None):
        stage = self.stamp["stage"]
        if Path(path).name == "model.ckpt" and Path(path).parent.name == "search":
            copy_run("in_search")
        save(self, checkpoint, path)
        if Path(path).name == "last.ckpt" and stage != "source":
            copy_run(f"in_{stage}")

    with (
        patch.object(checkpoints.SafeCheckpointIO, "save_checkpoint", save_and_copy),
        patch.multiple(history, SHORTEST_GAP=0, SAVING_SHARE=float("inf")),
    ):
        yield
    copy_run("finished")
    shutil.rmtree("run")


def make_domain(configure, release):
    config = configure() | {"stages": {stage: {"max_epochs": 3} for stage in ("source", "search", "target")}}
    method = config.pop("method", "pstl")
    Path("task.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    with copying_each_stage(release):
        main(["fit", "--config", "task.yaml", "--method", method, "--output", "run"])
    stored = ["--config", "finished/config.yaml", "--ckpt_path", "finished/model.ckpt"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["test", *stored])
    Path("test.json").write_text(printed.getvalue())
    main(["predict", *stored, "--output", "predictions.csv"])


def make_own(name, release):
    from tests.released import own_modules  # Release 0.1.0 has no taps to import.

    kind = own_modules.MODULES[name]
    torch.manual_seed(0)
    labels = torch.arange(own_modules.TEST.stop) % 2
    torch.save([*kind.draw(labels), labels], "samples.pt")
    save_file(kind.untapped().state_dict(), "given.safetensors")

    trainer = own_modules.searching_trainer()
    trainer.fit(kind(), own_modules.Samples())
    trainer.save_checkpoint("trainer.ckpt")
    with copying_each_stage(release):
        runs = own_modules.compare_in("run", kind)["runs"]
    paths = ["trainer.ckpt", *(f"finished/{run['checkpoint']}" for run in runs)]
    outputs = {path: own_modules.outputs_of(own_modules.load(kind, path)) for path in paths}
    save_file(outputs, "outputs.safetensors")


ARCHIVES = {
    "0.1.0": {domain.__name__: partial(make_domain, domain) for domain in (images, health, chips)},
    "0.2.0": {
        "images": partial(make_domain, images),
        "images_taps": partial(make_domain, images_taps),
        "images_taps_groups": partial(make_domain, images_taps_groups),
        "health": partial(make_domain, partial(health, taps=False)),
        "health_taps_groups": partial(make_domain, health_taps_groups),
        "chips": partial(make_domain, chips),
        **{f"own_{name}": partial(make_own, name) for name in ("texts", "pictures", "pairs")},
    },
}


if __name__ == "__main__":
    release, *names = sys.argv[1:]
    destination = Path(__file__).resolve().parent / release
    destination.mkdir(exist_ok=True)
    for name in names or ARCHIVES[release]:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            small_backbones("networks.backbones"),
        ):
            ARCHIVES[release][name](release)
            shutil.make_archive(str(destination / name), "xztar")
