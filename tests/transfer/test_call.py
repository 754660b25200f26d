"""``compare`` from Python, on modules that have none of our hooks."""

import json
import os
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassF1Score

from pstl_lightning import DatasetMetric, InputError, add_taps, cli, compare
from tests.transfer import plain

SHORT = {"seeds": 1, "trainer": {"max_epochs": 4}, "output": "out"}
LOADED = torch.eye(8, 6) + 0.01 * torch.arange(48.0).view(8, 6).sin()


class Steps:
    """A classifier whose first layer is pretrained, and whose head is defined before it."""

    rate = 0.01

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(8, 3), nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.body[0].load_state_dict({"weight": LOADED, "bias": torch.zeros(8)})

    def forward(self, points):
        return self.head(self.body(points))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())
        self.log("val/loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)]


class Old(Steps, pl.LightningModule):
    pass


class New(Steps, lightning.pytorch.LightningModule):
    pass


class NewBlobs(lightning.pytorch.LightningDataModule):
    shift, num_workers = 0.0, 0
    setup, train_dataloader = plain.Blobs.setup, plain.Blobs.train_dataloader
    val_dataloader, test_dataloader = plain.Blobs.val_dataloader, plain.Blobs.test_dataloader


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(run, folder="out"):
    return torch.load(Path(folder, run["checkpoint"]), weights_only=True)["state_dict"]


def curves(run):
    return json.loads(Path("out", run["stages"]["target"], "stage.json").read_text())["curves"]


def test_one_call_runs_every_method_and_leaves_the_callers_things_alone(capsys):
    module, data, stream = Old(), plain.Blobs(), torch.get_rng_state()
    results = compare(lambda: module, data, **SHORT)

    assert results == json.loads(Path("out/results.json").read_text()) and results["metric"] == "acc"
    methods = [run["method"] for run in results["runs"]]
    assert methods == ["scratch", "zero_shot", "finetune", "linear_probe", "lp_ft", "search", "pstl"]
    assert "against finetune" in capsys.readouterr().out and Path("out/report.html").exists()
    assert module.body[0].weight.equal(LOADED) and not hasattr(data, "train")
    assert torch.get_rng_state().equal(stream) and "PL_GLOBAL_SEED" not in os.environ


def test_either_package_gives_the_same_weights():
    found = []
    for name, module, data in (
        ("a", Old, plain.Blobs),
        ("b", New, NewBlobs),
        ("c", New, plain.Blobs),
        ("d", Old, NewBlobs),
    ):
        options = SHORT | {"output": name, "rate_factors": [1]}
        found.append(weights(compare(module, data(), methods=["pstl"], **options)["runs"][0], name))

    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def test_the_commands_take_the_other_packages_module_and_callbacks(capsys):
    args = [f"--model={__name__}.New", f"--data={__name__}.NewBlobs", "--trainer.max_epochs=2"]
    args += ["--trainer.callbacks=lightning.pytorch.callbacks.LearningRateMonitor"]
    cli.main(["fit", *args, "--method=scratch", "--rate_factors=[1]", "--output=out"])
    capsys.readouterr()
    cli.main(["test", "--config=out/config.yaml", "--ckpt_path=out/model.ckpt"])

    [run] = json.loads(Path("out/results.json").read_text())["runs"]
    assert json.loads(capsys.readouterr().out)["test"] == run["test"]


def test_scratch_keeps_nothing_that_was_loaded():
    [run] = compare(Old, plain.Blobs(), methods=["scratch"], rate_factors=[1e-6], **SHORT)["runs"]

    assert not torch.allclose(weights(run)["body.0.weight"], LOADED, atol=0.3)


def test_scratch_is_left_out_where_it_cannot_start_anew(capsys):
    def frozen():
        module = Old()
        module.body.requires_grad_(False)
        return module

    results = compare(frozen, plain.Blobs(), methods=["scratch", "zero_shot"], **SHORT)

    assert [run["method"] for run in results["runs"]] == ["zero_shot"]
    for text in (capsys.readouterr().out, Path("out/report.html").read_text()):
        assert "scratch is left out" in text and "body.0.weight" in text


def test_a_factor_trains_as_a_module_with_that_rate_does():
    faster = type("Faster", (Old,), {"rate": 8 * Old.rate})
    [scaled] = compare(Old, plain.Blobs(), methods=["finetune"], rate_factors=[8], **SHORT)["runs"]
    options = SHORT | {"output": "own", "rate_factors": [1]}
    [own] = compare(faster, plain.Blobs(), methods=["finetune"], **options)["runs"]

    torch.testing.assert_close(weights(scaled), weights(own, "own"))


@pytest.mark.parametrize(
    ("monitor", "logged", "best"), [(None, "val/loss", min), ("val/acc", "val/acc", max)]
)
def test_finetune_widens_its_grid_and_keeps_what_the_logged_value_favours(monitor, logged, best):
    [run] = compare(Old, plain.Blobs(), methods=["finetune"], monitor=monitor, **SHORT)["runs"]

    scores = {name: best(point[logged] for point in points) for name, points in curves(run).items()}
    assert run["validation"] == best(scores.values()) == scores[f"target_lrx{run['rate_factor']}"]
    assert run["rate_factor"] > 4


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"validation_step": lambda self, batch: None}, "no loss or accuracy"),
        ({"rate": 1e-5}, "furthest tried"),
    ],
)
def test_a_baseline_that_could_not_be_tuned_says_so_beside_the_verdict(capsys, changes, reason):
    compare(type("Mine", (Old,), changes), plain.Blobs(), methods=["finetune", "search"], **SHORT)

    printed, page = capsys.readouterr().out, Path("out/report.html").read_text()
    assert "one seed cannot tell (finetune untuned)" in printed and reason in printed
    assert reason in page[: page.index("All methods")] and "untuned fine-tuning" in page


def test_the_probe_fits_the_layer_that_runs_last_as_well_as_scikit_learn_does():
    [run] = compare(Old, plain.Blobs(), methods=["linear_probe"], **SHORT)["runs"]

    pl.seed_everything(0, verbose=False)
    (data := plain.Blobs()).setup("fit")
    train, test = (((points @ LOADED.T).tanh(), labels) for points, labels in (data.train[:], data.test[:]))
    assert weights(run)["body.0.weight"].equal(LOADED)
    assert run["test"] >= LogisticRegression().fit(*train).score(*test) - 0.06


def test_only_the_search_moves_the_taps_and_it_takes_a_metric():
    class Tapped(plain.Net):
        def __init__(self):
            super().__init__(width=2)
            add_taps(self.layers)

    f1 = DatasetMetric(MulticlassF1Score(3), lambda module, batch: (module(batch[0]), batch[1]))
    options = SHORT | {"methods": ["finetune", "lp_ft", "search", "pstl"], "rate_factors": [1]}
    runs = compare(Tapped, plain.Blobs(), fitness=f1, **options)["runs"]

    assert [bool(weights(run)["layers.tap_weight"].any()) for run in runs] == [False, False, True, True]
    losses = [point["train_loss"] for point in curves(runs[-1])["target"]]
    assert max(losses) < 0.7 * curves(runs[0])["target"][0]["train_loss"]


def test_a_call_resumes_with_more_seeds_and_with_nothing_else_changed():
    options = SHORT | {"methods": ["zero_shot"], "resume": True, "source": plain.Blobs(shift=1)}
    [first] = compare(Old, plain.Blobs(), **options)["runs"]
    options |= {"seeds": 2}

    assert compare(Old, plain.Blobs(), **options)["runs"][0] == first
    with pytest.raises(InputError, match="the data changed"):
        compare(Old, plain.Blobs(shift=2), **options)
    with pytest.raises(InputError, match=r"trainer\.max_epochs was 4 and is 5"):
        compare(Old, plain.Blobs(), **options | {"trainer": {"max_epochs": 5}})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seeds": 0}, "seeds"),
        ({"seeds": None}, "seeds"),
        ({"seed": None}, "seed"),
        ({"max_epochs": 3}, "^compare takes no max_epochs. Give trainer="),
        ({"trainer": {"epochs": 3}}, "epochs"),
        ({"monitor": "val_loss"}, "but val/acc, val/loss"),
        ({"datamodule": [1, 2]}, "LightningDataModule"),
        ({"module": nn.Identity}, "LightningModule"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(options, named):
    with pytest.raises(InputError, match=named):
        compare(**{"module": Old, "datamodule": plain.Blobs()} | options)
    assert not list(Path().iterdir())
