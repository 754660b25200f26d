"""The metric that the config names selects, scores and guides every method; so do class weights."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import ImageClassifier, InputError, cli
from pstl_lightning.modules.supervised import linear_probe
from pstl_lightning.readout import Features
from pstl_lightning.tasks.multiclass.task import Multiclass
from tests.image_samples import array_data, quiet_trainer


@pytest.mark.parametrize("plain", [False, True])
def test_balanced_class_weights_are_scikit_learns(tmp_path, plain):
    module, data = ImageClassifier(image_size=8, class_weights="balanced"), array_data(tmp_path, (40, 10, 5))
    images, labels = map(torch.cat, zip(*data.train_dataloader(), strict=True))
    quiet_trainer(limit_val_batches=0).fit(
        module, DataLoader(TensorDataset(images, labels), 8) if plain else data
    )
    ratio = module.search_fitness([images, labels]) / F.cross_entropy(
        module(images), labels, reduction="none"
    )
    np.testing.assert_allclose(ratio.detach(), compute_sample_weight("balanced", labels), rtol=1e-4)


def test_the_search_follows_the_metric_unless_it_is_accuracy():
    logits = torch.tensor([[1.0, 0.0]] * 4)
    followed = ImageClassifier(classes=2, image_size=8, metric="balanced_accuracy").search_metric()
    assert followed.gain(logits, torch.tensor([0, 0, 0, 1])) == 0.5
    assert ImageClassifier(classes=2, image_size=8).search_metric() is None


def test_the_probe_follows_the_metric_and_the_class_weights():
    torch.manual_seed(0)
    labels = (torch.arange(400) % 10 == 0).long()
    features = torch.randn(400, 20) + 0.3 * labels[:, None]

    def recall(*options):
        task = Multiclass(*options)
        task.names = ["common", "rare"]
        task.learn(lambda: labels)
        fit = linear_probe.fit_head(Features.of(features.clone()), labels, task)
        return metrics.balanced_accuracy_score(labels, fit.cross_validated.argmax(1))

    assert recall("accuracy") + 0.05 < recall("balanced_accuracy")
    assert recall("accuracy") + 0.05 < recall("accuracy", "balanced")


def test_the_configs_metric_scores_each_method_and_the_search_follows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, labels = np.random.default_rng(0), (np.arange(600) % 8 == 0).astype(int)
    images = random.integers(0, 200, (600, 8, 8, 3)) + 8 * labels[:, None, None, None]
    np.savez("rare.npz", images=images.astype("u1"), labels=labels)
    config = {
        "model": {"class_path": "ImageClassifier", "init_args": {"image_size": 8, "taps": True}},
        "source": {"class_path": "FontDigitsDataModule", "init_args": {"train_size": 40}},
        "data": {"class_path": "ArrayDataModule", "init_args": {"train": "rare.npz", "augment": 0}},
        "trainer": {"max_epochs": 1},
    }
    (tmp_path / "task.yaml").write_text(json.dumps(config))
    found = {}
    for name, option in (("loss", "--metric"), ("metric", "--model.metric")):
        options = ["--method=search", f"{option}=balanced_accuracy", f"--output={name}"]
        cli.main(["fit", "--config=task.yaml", *options])
        found[name] = json.loads((tmp_path / name / "results.json").read_text())
        assert (found[name]["metric"], found[name]["mode"]) == ("balanced_accuracy", "max")
    assert found["metric"]["runs"][0]["test_full"] > found["loss"]["runs"][0]["test_full"] + 0.03


@pytest.mark.parametrize("option", ["metric", "class_weights"])
def test_an_unknown_choice_is_named(option):
    with pytest.raises(InputError, match=f"{option}: .*'best'"):
        ImageClassifier(**{option: "best"})
