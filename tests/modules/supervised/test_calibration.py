"""Each method's probabilities are calibrated, and neither its answers nor the later stages notice."""

import json

import lightning.pytorch
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error

from pstl_lightning import ImageClassifier, cli
from pstl_lightning.datamodules import HandwrittenDigitsDataModule
from pstl_lightning.tasks.multiclass.task import Multiclass
from pstl_lightning.tasks.task import Answers


def fit_scale(logits, labels):
    return Multiclass().calibration(Answers(logits, labels, "abcde"))


def drawn(count, seed=0):
    """Return logits, and labels that are drawn from their probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(count, 5, generator=generator)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("factor", [0.1, 1, 20])
def test_many_images_reveal_the_temperature(factor):
    logits, labels = drawn(2000)
    assert fit_scale(logits * factor, labels) == pytest.approx(1 / factor, rel=0.1)


def test_a_few_images_move_it_only_as_far_as_they_show():
    sure, labels = 6 * torch.eye(5), torch.arange(5)
    assert 1 <= fit_scale(sure, labels) < 1.3
    assert fit_scale(sure, labels.roll(1)) < 0.25
    assert fit_scale(sure * torch.nan, labels) == pytest.approx(1, abs=0.01)
    assert np.abs(np.log([fit_scale(*drawn(5, seed)) for seed in range(30)])).mean() < 0.3


def test_it_follows_moved_taps():
    module = ImageClassifier("timm/test_resnet", pretrained=False, image_size=16)
    module.adapt_to(data := HandwrittenDigitsDataModule(train_size=100))
    for name, parameter in module.named_parameters():
        if "tap_" in name:
            parameter.normal_(0, 0.5)
    images = torch.rand(4, 3, 16, 16)
    before = module.eval()(images)
    assert module.end_method("zero_shot", data)
    after = module(images)
    factor = after.norm() / before.norm()
    assert factor < 0.5
    torch.testing.assert_close(after, factor * before)


def test_a_datamodule_of_the_other_lightning_package_calibrates_if_it_validates():
    module = ImageClassifier(image_size=8, classes=2)
    module.network.head.bias.data = torch.tensor([9.0, -9.0])
    images = torch.rand(20, 3, 8, 8)

    class Coins(lightning.pytorch.LightningDataModule):
        def val_dataloader(self):
            return DataLoader(TensorDataset(images, torch.arange(20) % 2), 10)

    assert not module.end_method("finetune", lightning.pytorch.LightningDataModule())
    assert module.end_method("finetune", Coins())
    assert module(images).softmax(1).max() < 0.8


def compare(folder, *args):
    config = {
        "model": {"class_path": "ImageClassifier", "init_args": {"image_size": 8, "learning_rate": 1e-3}},
        "source": {"class_path": "FontDigitsDataModule", "init_args": {"train_size": 60}},
        "data": {"class_path": "HandwrittenDigitsDataModule", "init_args": {"train_size": 150, "augment": 0}},
        "trainer": {"max_epochs": 3},
        "stages": {"search": {"max_epochs": 2}},
    }
    folder.mkdir()
    (folder / "task.yaml").write_text(json.dumps(config))
    options = ["--seeds=1", "--strategies=[Subspace]", f"--output={folder / 'out'}"]
    cli.main(["compare", f"--config={folder / 'task.yaml'}", *options, *args])
    return {run["method"]: run for run in json.loads((folder / "out/results.json").read_text())["runs"]}


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def test_calibrating_changes_only_the_probabilities(tmp_path, monkeypatch, on_cpu):
    runs, out = compare(tmp_path / "with"), tmp_path / "with/out"
    monkeypatch.setattr(ImageClassifier, "end_method", lambda *_: False)
    plain = compare(tmp_path / "without")

    for method, run in runs.items():
        assert run["test_full"] == plain[method]["test_full"]
        # The probe's readout has calibrated it already, and lp_ft may keep its weights.
        assert run["ece"] != plain[method]["ece"] or "probe" in run["stages"]
        for stage in run["stages"].values():
            both = (weights(tmp_path / name / "out" / stage / "model.ckpt") for name in ("with", "without"))
            torch.testing.assert_close(*both, rtol=0, atol=0)
        assert Image.open(out / run["folder"] / "reliability.png").format == "PNG"
    assert sum(run["ece"] for run in runs.values()) < 0.8 * sum(run["ece"] for run in plain.values())
    assert runs["finetune"]["ece"] < plain["finetune"]["ece"] / 2
    assert "finetune: reliability" in (out / "report.html").read_text()

    module = ImageClassifier.load_from_checkpoint(out / runs["finetune"]["checkpoint"], weights_only=True)
    module.adapt_to(data := HandwrittenDigitsDataModule(train_size=150))
    images, labels = map(torch.cat, zip(*data.full_test_dataloader(), strict=True))
    error = multiclass_calibration_error(module(images).detach().softmax(1), labels, 10)
    assert runs["finetune"]["ece"] == pytest.approx(float(error), abs=1e-4)


def test_a_solved_search_is_left_as_it_is_even_when_pstl_hands_it_on(tmp_path):
    options = ["--methods=[search,pstl]", "--model.taps=true", "--model.learning_rate=1e3"]
    runs = compare(tmp_path / "run", *options, "--stages.source.max_epochs=1")
    searched = weights(tmp_path / "run/out" / runs["search"]["stages"]["search"] / "model.ckpt")
    for run in runs.values():
        torch.testing.assert_close(
            weights(tmp_path / "run/out" / run["checkpoint"]), searched, rtol=0, atol=0
        )
