"""One suite of checks for every task in every domain, through the real command line."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from pstl_lightning import cli
from tests.task_samples import DOMAINS, NAMES, TASKS
from tests.text_samples import needs_text_export

METHODS = ["scratch", "zero_shot", "finetune", "linear_probe", "lp_ft", "search"]
ALL_METHODS = [f"--methods={json.dumps(METHODS)}", "--strategies=[Subspace]", "--seeds=1"]
PICTURES = {
    "classes": {"confusion.png", "reliability.png"},
    "labels": {"labels.png", "reliability.png"},
    "numbers": {"predicted.png"},
}


@dataclass
class Run:
    """A comparison of all methods, in ``folder / "out"``, and the truth about its test samples."""

    folder: Path
    domain: object
    task: str
    tables: dict

    def command(self, name, *args):
        cli.main([name, f"--config={self.folder / 'task.yaml'}", *map(str, args)])

    def results(self, output="out"):
        return json.loads((self.folder / output / "results.json").read_text())

    def row(self, method, output="out"):
        return next(run for run in self.results(output)["runs"] if run["method"] == method)

    def checkpoint(self, method):
        return self.folder / "out" / self.row(method)["checkpoint"]

    def predictions(self, method):
        """Return what predict writes for the test samples, with no cell taken for anything but text."""
        path = self.folder / f"{method}.csv"
        if not path.exists():
            inputs = self.domain.to_predict(self.folder)
            self.command("predict", "--ckpt_path", self.checkpoint(method), inputs, "--output", path)
        return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture(scope="module", params=[(domain, task) for domain in DOMAINS for task in TASKS], ids="-".join)
def run(request, tmp_path_factory):
    domain, task = DOMAINS[request.param[0]], request.param[1]
    folder = tmp_path_factory.mktemp("-".join(request.param))
    config, tables = domain.write(folder, task)
    (folder / "task.yaml").write_text(json.dumps(config))
    run = Run(folder, domain, task, tables)
    with mock.patch.dict(os.environ):
        run.command("compare", *ALL_METHODS, "--output", folder / "out")
    return run


def marks(cells):
    return np.array([[name in cell.lstrip("'").split(";") for name in NAMES] for cell in cells])


def headline(run, answers):
    """Score some answers as scikit-learn does."""
    truth = run.tables["test"]
    if run.task == "classes":
        return metrics.accuracy_score(marks(truth["label"]), marks(answers["class"]))
    if run.task == "labels":
        return metrics.f1_score(marks(truth["label"]), marks(answers["labels"]), average="micro")
    predicted = answers.rename(columns=lambda name: name.lstrip("'"))[NAMES[:2]].astype(float)
    trained = run.tables["train"].iloc[torch.load(run.checkpoint("search"))[run.domain.data]["train"]]
    span = trained[NAMES[:2]].max() - trained[NAMES[:2]].min()
    return np.nanmean(((predicted - truth[NAMES[:2]]).abs() / span).to_numpy())


@pytest.mark.parametrize("method", ["zero_shot", "finetune", "linear_probe", "search"])
def test_the_score_is_that_of_the_predictions(run, method):
    assert run.row(method)["test_full"] == pytest.approx(headline(run, run.predictions(method)), abs=1e-4)


def test_every_method_has_the_headline_and_the_pictures_and_the_readouts_learn(run):
    results = run.results()
    expected = {"classes": ("accuracy", "max"), "labels": ("micro_f1", "max"), "numbers": ("mae", "min")}
    assert (results["metric"], results["mode"]) == expected[run.task]
    assert [row["method"] for row in results["runs"]] == METHODS
    for row in results["runs"]:
        assert {path.name for path in (run.folder / "out" / row["folder"]).glob("*.png")} == PICTURES[
            run.task
        ]
    for method in ("linear_probe", "search"):
        score = run.row(method)["test_full"]
        assert score < 0.17 if run.task == "numbers" else score > 0.8


def test_predict_has_the_tasks_columns_and_keeps_names_as_text(run):
    names = ["'=cat" if name == "=cat" else name for name in NAMES]
    own = {"classes": ["class", "probability"], "labels": ["labels", *sorted(names)], "numbers": names[:2]}
    assert list(run.predictions("search")) == [run.domain.id_column, *own[run.task]]


def test_an_export_says_how_to_read_its_outputs_and_agrees_with_predict(run):
    if run.task == "classes":
        pytest.skip("each domain's own tests export classes, and an export takes seconds")
    if run.domain is DOMAINS["texts"]:
        needs_text_export()
    onnxruntime = pytest.importorskip("onnxruntime")
    run.command("export", "--ckpt_path", run.checkpoint("search"), "--output", run.folder / "model.onnx")
    session = onnxruntime.InferenceSession(run.folder / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    [outputs] = session.run(None, run.domain.onnx_inputs(run.folder, metadata))
    names = np.array(json.loads(metadata["classes"]))
    answers = run.predictions("search").rename(columns=lambda name: name.lstrip("'"))
    assert metadata["task"] == TASKS[run.task]
    if run.task == "labels":
        chances = 1 / (1 + np.exp(-outputs))
        np.testing.assert_allclose(chances, answers[names].astype(float), atol=1e-3)
        given = [";".join(names[row]) for row in chances > json.loads(metadata["thresholds"])]
        assert (marks(given) == marks(answers["labels"])).all()
    else:
        np.testing.assert_allclose(outputs, answers[names].astype(float), rtol=1e-3, atol=1e-2)


def test_safetensors_keep_all_that_predict_needs(run):
    path = run.folder / "model.safetensors"
    run.command("export", "--ckpt_path", run.checkpoint("search"), "--output", path)
    output = run.folder / "again.csv"
    run.command("predict", "--ckpt_path", path, run.domain.to_predict(run.folder), "--output", output)
    assert pd.read_csv(output, dtype=str, keep_default_na=False).equals(run.predictions("search"))


def test_a_resume_from_the_stages_checkpoints_gives_the_same_scores(run):
    shutil.copytree(run.folder / "out", run.folder / "resumed")
    for method in ("finetune", "linear_probe", "search"):
        (run.folder / "resumed" / run.row(method)["folder"] / "result.json").unlink()
    (run.folder / "resumed/results.json").unlink()
    run.command("compare", *ALL_METHODS, "--resume=true", "--output", run.folder / "resumed")
    assert [run.row(it, "resumed")["test_full"] for it in METHODS] == [
        run.row(it)["test_full"] for it in METHODS
    ]
