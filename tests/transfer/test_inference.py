"""Scoring a checkpoint again gives what its run found."""

import json

import pytest
import torch

from tests.transfer import plain


class Accumulating(plain.Net):
    """It gathers its outputs over the epoch, and never clears them."""

    def __init__(self):
        super().__init__()
        self.losses = []

    def test_step(self, batch):
        self.losses.append(torch.nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="none"))

    def on_test_epoch_end(self):
        self.log("test_loss", torch.cat(self.losses).mean())


def score_of(project, capsys, weights):
    capsys.readouterr()
    project.call("test", "--ckpt_path", weights)
    return json.loads(capsys.readouterr().out)["test"]


def test_an_export_is_tested_on_the_split_of_the_seed_that_trained_it(project, capsys):
    project.write(metric="loss")
    [run] = project.run("fit", "out", "--method=scratch", "--seed_everything=5")
    project.call("export", "--ckpt_path=out/model.ckpt", "--output=again.safetensors")

    for weights in ("out/model.safetensors", "again.safetensors"):
        assert score_of(project, capsys, weights) == pytest.approx(run["test"])


def test_the_batch_that_finds_the_metric_does_not_count_twice(project, capsys):
    project.write(method="scratch")
    project.config.write_text(
        project.config.read_text().replace(f"{plain.__name__}.Net", f"{__name__}.Accumulating")
    )
    [run] = project.run("fit", "out")

    assert score_of(project, capsys, "out/model.ckpt") == pytest.approx(run["test"])
