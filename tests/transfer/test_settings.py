"""A resume refuses what would mix results, though no config holds it."""

import csv
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset
from torchmetrics.classification import MulticlassF1Score

from pstl_lightning import DatasetMetric, ImageClassifier, ImageFolderDataModule, InputError, compare
from pstl_lightning.transfer import fingerprints
from tests.transfer import plain

RATE, COSTS = 0.01, torch.ones(3)


class Model(pl.LightningModule):
    """It saves no hyperparameters."""

    temperature = 1.0

    def __init__(self, decay=0.0, dropout=0.1, smoothing=0.0, weight=1.0, token="secret"):
        super().__init__()
        self._decay, self.token, self.built = decay, token, time.time_ns() / 1e9
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(6, 3))
        self.loss = nn.CrossEntropyLoss(torch.tensor([weight, 1, 1]), label_smoothing=smoothing)

    def forward(self, points):
        return self.layers(points) / self.temperature

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE, weight_decay=self._decay)


class Points(Dataset):
    def __init__(self, wrong=None):
        self._points, self._wrong = torch.arange(240.0).view(40, 6).sin(), wrong

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self._points[index], (index + (index == self._wrong)) % 3


def points(batch_size=20, wrong=None, groups=None):
    train = Points(wrong)
    if groups:
        train.sample_groups = groups
    return pl.LightningDataModule.from_datasets(train, None, Points(), batch_size=batch_size)


def cost(module, batch, weight=1.0) -> torch.Tensor:
    return weight * COSTS[batch[1]] * F.cross_entropy(module(batch[0]), batch[1], reduction="none")


def weighted(weight):
    return lambda module, batch: cost(module, batch, weight)


def f1(average):
    return DatasetMetric(MulticlassF1Score(3, average=average), lambda module, it: (module(it[0]), it[1]))


def run(**changes):
    options = {"module": Model, "datamodule": points(), "methods": ["zero_shot"], "seeds": 1, "output": "out"}
    return compare(**options | changes, resume=True)["runs"]


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"module": partial(Model, decay=0.1)}, "decay was 0 and is 0.1"),
        ({}, {"module": lambda: Model(dropout=0.5)}, "p was 0.1 and is 0.5"),
        ({}, {"module": lambda: Model(smoothing=0.2)}, "label_smoothing was 0 and is 0.2"),
        ({}, {"module": lambda: Model(token="other")}, "model.token differs"),
        ({"source": points()}, {"source": points(batch_size=5)}, "batch_size was 20 and is 5"),
        ({}, {"datamodule": points(wrong=13)}, "the data changed"),
        ({"datamodule": points(groups=[0, 1] * 20)}, {"datamodule": points(groups=range(40))}, "groups"),
        ({"fitness": partial(cost, weight=1)}, {"fitness": partial(cost, weight=9)}, "was 1 and is 9"),
        ({"fitness": weighted(1)}, {"fitness": weighted(9)}, "fitness.weight was 1 and is 9"),
        ({"fitness": lambda m, b: cost(m, b)}, {"fitness": lambda m, b: cost(m, b) ** 2}, "fitness.code"),
        ({"fitness": f1("macro")}, {"fitness": f1("micro")}, "average"),
    ],
)
def test_a_change_is_named_and_touches_nothing(project, monkeypatch, before, after, named):
    monkeypatch.setattr(fingerprints, "_MOST_SAMPLES", 10)
    before = before | {"trainer": {"max_epochs": 1, "limit_train_batches": 1}}
    [first] = run(**before)
    files = project.files("out")

    with pytest.raises(InputError, match=named):
        run(**before | after, seeds=2)
    assert project.files("out") == files and not any(b"secret" in content for content in files.values())
    assert run(**before) == [first]


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("RATE", 0.5, "optimizer.0.lr was 0.01 and is 0.5"),
        ("COSTS", torch.arange(3.0), "fitness.COSTS"),
        ("Model.temperature", 2.0, "temperature"),
    ],
)
def test_an_edited_constant_is_a_change_too(project, monkeypatch, name, value, named):
    run(fitness=cost)
    owner, _, name = name.rpartition(".")
    monkeypatch.setattr(Model, name, value) if owner else monkeypatch.setitem(globals(), name, value)

    with pytest.raises(InputError, match=named):
        run(fitness=cost)


def test_a_commands_fitness_may_not_change_under_its_name(project, refused, monkeypatch):
    args = ("fit", "out", "--method=scratch", f"--search_options.fitness={__name__}.cost", "--resume=true")
    project.run(*args)
    monkeypatch.setitem(globals(), "COSTS", torch.arange(3.0))

    assert "fitness.COSTS" in refused(project.run, *args)


def test_what_a_fitness_logs_as_it_runs_is_no_change(project):
    calls = []

    def noting(module, batch):
        calls.append(len(batch[0]))
        return cost(module, batch)

    options = {"fitness": noting, "methods": ["search"], "stages": {"search": {"max_epochs": 1}}}
    [first] = run(**options)

    assert calls and run(**options, seeds=2)[0] == first


def test_changed_groups_of_images_are_refused(project):
    random = np.random.default_rng(0)
    Path("photos").mkdir()
    for at in range(36):
        Image.fromarray(random.integers(255, size=(8, 8, 3), dtype="u1")).save(f"photos/{at}.png")

    def resume(group, cage):
        with Path("photos/labels.csv").open("w", newline="") as file:
            rows = [[f"{at}.png", "ab"[at % 2], at % 12, at // cage] for at in range(36)]
            csv.writer(file).writerows([["file", "label", "litter", "cage"], *rows])
        data = ImageFolderDataModule("photos", group=group, split="enough")
        model, trainer = partial(ImageClassifier, image_size=8, learning_rates=[0.01]), {"max_epochs": 1}
        return run(module=model, datamodule=data, methods=["scratch"], trainer=trainer)

    first = resume("cage", 2)
    for changed in (("litter", 2), ("cage", 4)):
        with pytest.raises(InputError, match="the data changed"):
            resume(*changed)
    assert resume("cage", 2) == first


def test_no_jobs_is_one_job(project):
    assert len(compare(plain.Net, plain.Blobs(), methods=["zero_shot"], seeds=1, jobs=None)["runs"]) == 1
