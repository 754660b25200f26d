"""Write ``format1/``: tiny runs of each domain on generated data, as release 0.1.0 stores them.

It needs that release's code. From the repository's root::

    git worktree add ../released 79272ae
    PYTHONPATH=../released python tests/released/make_format1.py

Each domain's archive holds its data, a ``finished`` run of ``pstl``, what ``test`` and ``predict`` made of
it, and the run folder as a kill would have left it ``in_search`` and ``in_target``, after one epoch.
"""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import yaml
from narrow import NarrowCifarNet
from pstl_lightning.transfer.checkpoints import SafeCheckpointIO

from pstl_lightning.callbacks import journal
from pstl_lightning.cli import main
from pstl_lightning.networks.backbones import OWN_NETWORKS
from tests.chip_samples import sample
from tests.health_samples import Study

LEFT_OUT = shutil.ignore_patterns("*.png", "*.html", ".lock", "metrics")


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


def health():
    Study.simulate(".", subjects=40)
    return {
        "model": part("OutcomeRegressor", hidden_size=8, learning_rates=[0.01]),
        "source": part("HealthDataModule", features="survey.csv", outcomes="outcomes.csv"),
        "data": part("HealthDataModule", features="methylation.csv", outcomes="outcomes.csv"),
    }


def chips():
    for seed, name in enumerate(("source", "target")):
        sample(seed, hard=4, soft=4, ports=2, nets=16).write(Path(name))
    return {
        "model": part("MacroPlacer", episodes=150, source_episodes=12, start_ups=2, polish=5),
        "source": part("NetlistDataModule", designs="source", batch_size=4, test_episodes=2),
        "data": part("NetlistDataModule", designs="target", batch_size=4, test_episodes=2),
    }


def part(name, **arguments):
    return {"class_path": name, "init_args": arguments}


def save_and_copy(self, checkpoint, path, storage_options=None, save=SafeCheckpointIO.save_checkpoint):
    save(self, checkpoint, path)
    stage = self.stamp["stage"]
    if Path(path).name == "last.ckpt" and stage != "source" and not Path(f"in_{stage}").exists():
        shutil.copytree("run", f"in_{stage}", ignore=LEFT_OUT)


def make(domain):
    config = domain() | {"stages": {stage: {"max_epochs": 3} for stage in ("source", "search", "target")}}
    Path("task.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    with patch.object(SafeCheckpointIO, "save_checkpoint", save_and_copy):
        main(["fit", "--config", "task.yaml", "--output", "run"])
    shutil.copytree("run", "finished", ignore=LEFT_OUT)
    shutil.rmtree("run")
    stored = ["--config", "finished/config.yaml", "--ckpt_path", "finished/model.ckpt"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["test", *stored])
    Path("test.json").write_text(printed.getvalue())
    main(["predict", *stored, "--output", "predictions.csv"])


if __name__ == "__main__":
    OWN_NETWORKS["cifarnet"] = NarrowCifarNet
    journal.SHORTEST_GAP, journal.SAVING_SHARE = 0, float("inf")
    for domain in (images, health, chips):
        archive = Path(__file__).resolve().parent / "format1" / domain.__name__
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            make(domain)
            shutil.make_archive(str(archive), "xztar")
