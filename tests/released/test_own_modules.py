"""Users' own modules with taps, as release 0.2.0 stored them, still give the same outputs and resume."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from pstl_lightning.cli import main
from tests.released.archives import (
    curve_of,
    mark_first_epoch,
    numbers_in,
    read_json,
    taps_moved,
    unpack,
    weights_in,
)
from tests.released.own_modules import MODULES, Samples, compare_in, load, outputs_of, searching_trainer


@pytest.fixture(params=MODULES)
def kind(request, tmp_path, monkeypatch, on_cpu):
    """The module's class, in its archive's folder."""
    unpack(f"0.2.0/own_{request.param}", tmp_path)
    monkeypatch.chdir(tmp_path)
    return MODULES[request.param]


def released_runs():
    return read_json("finished/results.json")["runs"]


def assert_released_outputs(outputs, checkpoint):
    torch.testing.assert_close(outputs, load_file("outputs.safetensors")[checkpoint], rtol=1e-4, atol=1e-3)


def test_each_checkpoint_gives_the_released_outputs(kind):
    for checkpoint in ("trainer.ckpt", *(f"finished/{run['checkpoint']}" for run in released_runs())):
        assert taps_moved(weights_in(checkpoint))
        assert_released_outputs(outputs_of(load(kind, checkpoint)), checkpoint)


def test_a_state_dict_gives_the_released_outputs(kind):
    module = kind()
    module.load_state_dict(weights_in("trainer.ckpt"))

    assert_released_outputs(outputs_of(module), "trainer.ckpt")


def test_a_trainer_that_resumes_a_finished_search_keeps_its_outputs(kind):
    module = kind()
    searching_trainer().fit(module, Samples(), ckpt_path="trainer.ckpt", weights_only=True)

    assert_released_outputs(outputs_of(module), "trainer.ckpt")


def test_an_export_predicts_the_released_outputs(kind):
    checkpoint = f"finished/{released_runs()[0]['checkpoint']}"
    classes = [f"--model={kind.__module__}.{kind.__name__}", f"--data={kind.__module__}.Samples"]
    Path("empty.yaml").write_text("source: null")
    main(["export", "--config=empty.yaml", *classes, "--ckpt_path", checkpoint, "--output=now.safetensors"])
    main(["predict", "--config=empty.yaml", *classes, "--ckpt_path=now.safetensors", "--output=now.csv"])

    assert_released_outputs(torch.tensor(pd.read_csv("now.csv").to_numpy()).float(), checkpoint)


def test_resuming_a_finished_comparison_keeps_its_results(kind):
    released = released_runs()

    assert compare_in("finished", kind, resume=True)["runs"] == released


def test_training_after_the_search_goes_on_to_the_released_outputs(kind):
    [last] = Path("in_target").rglob("last.ckpt")
    first = mark_first_epoch(last)
    runs = compare_in("in_target", kind, resume=True)["runs"]

    curve = curve_of(last.parent)
    assert curve[0] == first
    expected = numbers_in(curve_of(Path("finished", *last.parts[1:-1]))[-1])
    assert {name: curve[-1][name] for name in expected} == pytest.approx(expected, rel=1e-3)
    for run, released in zip(runs, released_runs(), strict=True):
        assert run["test_full"] == pytest.approx(released["test_full"], rel=1e-3)
        outputs = outputs_of(load(kind, f"in_target/{run['checkpoint']}"))
        assert_released_outputs(outputs, f"finished/{released['checkpoint']}")


def test_a_search_that_had_not_run_scores_soundly(kind):
    """Today's search may find other weights. A constant answer has a loss of 0.69."""
    runs = compare_in("in_search", kind, resume=True)["runs"]

    for run, released in zip(runs, released_runs(), strict=True):
        assert run["test_full"] < released["test_full"] + 0.1 < 0.6
