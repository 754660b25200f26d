"""Runs that release 0.1.0 stored still open. ``make_format1.py`` made them, and says what they hold."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

from pstl_lightning.cli import main
from pstl_lightning.networks.backbones.images import OWN_NETWORKS
from pstl_lightning.placement import load_design
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.transfer.comparison import number
from pstl_lightning.transfer.report.page import write_report
from tests.placement.plain_cost import plainly_legal
from tests.released.narrow import NarrowCifarNet

STORED = ["--config", "finished/config.yaml", "--ckpt_path", "finished/model.ckpt"]


@pytest.fixture(autouse=True, params=["images", "health", "chips"])
def _in_the_domains_folder(request, tmp_path, monkeypatch, on_cpu):
    with tarfile.open(Path(__file__).parent / "format1" / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(OWN_NETWORKS, "cifarnet", NarrowCifarNet)


def read(path):
    return json.loads(Path(path).read_text())


def unpolished(run):
    """Today's polish differs from the release's, so a chip's stored placement is compared before it."""
    if "before_polish" not in run:
        return [], run
    return ["--model.polish=0"], run | dict.fromkeys(("test", "test_full"), run["before_polish"])


def resume(folder, config="task.yaml"):
    main(["fit", "--config", config, "--output", folder, "--resume", "true"])
    [run] = read(f"{folder}/results.json")["runs"]
    return run


def mark_first_epoch(last):
    """Put a value into a checkpoint's curve, which a stage that started over would not have."""
    checkpoint = torch.load(last, weights_only=True)
    [point] = checkpoint["callbacks"]["Journal"]["points"]
    point["mark"] = 7.0
    torch.save(checkpoint, last)
    return point


def test_test_gives_the_released_scores(capsys):
    options, run = unpolished(*read("finished/results.json")["runs"])
    main(["test", *STORED, *options])
    scores, released = json.loads(capsys.readouterr().out), read("test.json")

    logged = released.pop("logged")
    assert scores["metric"] == released.pop("metric")
    assert [scores[name] for name in released] == pytest.approx([run[name] for name in released], rel=1e-5)
    assert {name: scores["logged"][name] for name in logged} == pytest.approx(logged, rel=1e-5)


def test_predict_gives_the_released_predictions():
    main(["predict", *STORED, "--output", "now.csv"])

    now, released = pd.read_csv("now.csv"), pd.read_csv("predictions.csv")
    if "node" in released:  # A chip's placement is polished anew.
        design, [run] = load_design(Path("target")), read("finished/results.json")["runs"]
        position = now[["x", "y"]].to_numpy()
        assert plainly_legal(design, position) and proxy_cost(design, position).proxy < run["before_polish"]
        now[["x", "y"]] = released[["x", "y"]]
    pd.testing.assert_frame_equal(now, released, rtol=1e-4)


def test_export_gives_the_released_weights():
    main(["export", *STORED, "--output", "now.safetensors"])

    now, released = map(safetensors.torch.load_file, ("now.safetensors", "finished/model.safetensors"))
    torch.testing.assert_close(now, released, rtol=0, atol=0)


def test_the_report_can_be_written_again():
    [run] = read("finished/results.json")["runs"]
    page = write_report(Path("finished")).read_text()

    assert number(run["test_full"]) in page and "search stage" in page and "target stage" in page


def test_resuming_a_finished_run_keeps_its_results():
    [released] = read("finished/results.json")["runs"]

    assert resume("finished", "finished/config.yaml").items() >= released.items()


@pytest.mark.parametrize("stage", ["search", "target"])
def test_an_interrupted_run_goes_on_from_its_checkpoint_to_the_released_score(stage):
    [last] = Path(f"in_{stage}").rglob("last.ckpt")
    first = mark_first_epoch(last)
    run, [released] = resume(f"in_{stage}"), read("finished/results.json")["runs"]

    [curve] = read(last.with_name("stage.json"))["curves"].values()
    assert curve[0] == first and [point["step"] for point in curve] == [1, 2, 3]
    [whole] = read(Path("finished", *last.parts[1:]).with_name("stage.json"))["curves"].values()
    numbers = {name: value for name, value in whole[-1].items() if isinstance(value, float)}
    # An episode that is played again counts once only if it matches the release's to the last bit.
    if "episodes" in numbers:
        assert curve[-1]["episodes"] == pytest.approx(numbers.pop("episodes"), rel=0.1)
    assert {name: curve[-1][name] for name in numbers} == pytest.approx(numbers, rel=1e-3)
    # The release kept trained weights on any gain, where today it must be beyond noise.
    kept_the_search = any("searched weights were kept" in note for note in run["notes"])
    score, before = (unpolished(own)[1]["test_full"] for own in (run, released))
    assert score == pytest.approx(before, rel=0.02 if kept_the_search else 1e-3)
    assert not last.exists()
