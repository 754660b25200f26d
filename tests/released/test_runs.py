"""Runs of each domain that a release stored still open, score, predict, export and resume as they did."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pstl_lightning.cli import main
from pstl_lightning.transfer.comparison import number
from pstl_lightning.transfer.report.page import write_report
from tests.released.archives import (
    curve_of,
    mark_first_epoch,
    numbers_in,
    read_checkpoint,
    read_json,
    taps_moved,
    unpack,
    weights_in,
)
from tests.released.small_backbones import small_backbones

CONFIG = ["--config", "finished/config.yaml"]
STORED = [*CONFIG, "--ckpt_path", "finished/model.ckpt"]
ROUNDING = 1e-5
"""How far two processors' scores of the same weights may differ, relatively."""
DRIFT = 1e-3
"""The same, after a few epochs of training on each."""


@dataclass(frozen=True)
class Archive:
    name: str
    has_taps: bool = False
    stages: tuple[str, ...] = ("search", "target")
    has_other_polish: bool = False
    """Release 0.1.0 polished chips in another way, so its placement is compared before the polish."""
    kept_a_gain_within_noise: bool = False
    """Release 0.1.0 kept trained weights on any gain. Today's `pstl` goes back to the searched ones."""

    def score(self, run, name="test_full"):
        return run["before_polish" if self.has_other_polish else name]

    @property
    def stages_with_curves(self):
        """A search for taps has one generation, so it has no curve and cannot stop part of the way."""
        return [stage for stage in self.stages if stage != "search" or not self.has_taps]

    @property
    def options(self):
        return ["--model.polish=0"] if self.has_other_polish else []


ARCHIVES = [
    Archive("0.1.0/images"),
    Archive("0.1.0/health", kept_a_gain_within_noise=True),
    Archive("0.1.0/chips", has_other_polish=True),
    Archive("0.2.0/images"),
    Archive("0.2.0/images_taps", has_taps=True),
    Archive("0.2.0/images_taps_groups", has_taps=True, stages=("search",)),
    Archive("0.2.0/health"),
    Archive("0.2.0/health_taps_groups", has_taps=True),
    Archive("0.2.0/chips"),
]
TAPPED = [archive for archive in ARCHIVES if archive.has_taps]
PART_WAY = [(archive, stage) for archive in ARCHIVES for stage in archive.stages_with_curves]


def name_of(value):
    return getattr(value, "name", value)


def for_each(archives):
    return pytest.mark.parametrize("archive", archives, ids=name_of)


@pytest.fixture(autouse=True)
def _in_the_archives_folder(archive, tmp_path, monkeypatch, on_cpu):
    unpack(archive.name, tmp_path)
    monkeypatch.chdir(tmp_path)
    with small_backbones():
        yield


def run_in(folder):
    [run] = read_json(f"{folder}/results.json")["runs"]
    return run


def resume(folder, config="task.yaml"):
    main(["fit", "--config", config, "--output", folder, "--resume", "true"])
    return run_in(folder)


def split_in(folder):
    """Return each subject's role, or the images of each role."""
    run = run_in(folder)
    if (subjects := Path(folder, run["folder"], "subjects.csv")).exists():
        return pd.read_csv(subjects)[["data", "subject", "use"]].to_dict("list")
    state = read_checkpoint(Path(folder, run["checkpoint"]))["ArrayDataModule"]
    return {role: state[role].tolist() for role in ("train", "val", "test", "full_test")}


@for_each(ARCHIVES)
def test_test_gives_the_released_scores(archive, capsys):
    main(["test", *STORED, *archive.options])
    scores = json.loads(capsys.readouterr().out)
    released = read_json("test.json")

    assert scores["metric"] == released["metric"]
    for name in ("test", "test_full"):
        assert scores[name] == pytest.approx(archive.score(run_in("finished"), name), rel=ROUNDING)
    logged = {name: scores["logged"][name] for name in released["logged"]}
    assert logged == pytest.approx(released["logged"], rel=ROUNDING, abs=1e-7)


@for_each(ARCHIVES)
def test_predict_gives_the_released_predictions(archive):
    main(["predict", *STORED, *archive.options, "--output", "now.csv"])
    now = pd.read_csv("now.csv", float_precision="round_trip")
    released = pd.read_csv("predictions.csv", float_precision="round_trip")

    if archive.has_other_polish:
        [log] = read_checkpoint("finished/model.ckpt")["placement"]["ledgers"].values()
        released[["x", "y"]] = log["best"].numpy()
    # A chip's placement is read from the checkpoint, so nothing rounds it.
    tolerance = {"check_exact": True} if "node" in released else {"rtol": 1e-4}
    pd.testing.assert_frame_equal(now, released, **tolerance)


@for_each(TAPPED)
def test_exported_taps_give_the_released_predictions(archive):
    main(["predict", *CONFIG, "--ckpt_path", "finished/model.safetensors", "--output", "now.csv"])

    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("predictions.csv"), rtol=1e-4)


@for_each(ARCHIVES)
def test_export_gives_the_released_weights(archive):
    main(["export", *STORED, "--output", "now.safetensors"])
    paths = ("now.safetensors", "finished/model.safetensors")
    now, released = map(load_file, paths)

    assert taps_moved(released) == archive.has_taps
    torch.testing.assert_close(now, released, rtol=0, atol=0)
    now, released = (safe_open(path, "pt").metadata() for path in paths)
    for name in released.keys() & {"classes", "backbone", "pixel_ranges"}:
        assert now[name] == released[name]


@for_each(ARCHIVES)
def test_the_report_can_be_written_again(archive):
    page = write_report(Path("finished")).read_text()

    assert number(run_in("finished")["test_full"]) in page
    assert all(f"{stage} stage" in page for stage in archive.stages_with_curves)


@for_each(ARCHIVES)
def test_resuming_a_finished_run_keeps_its_results(archive):
    released = run_in("finished")

    assert resume("finished", "finished/config.yaml").items() >= released.items()


@pytest.mark.parametrize(("archive", "stage"), PART_WAY, ids=name_of)
def test_a_stage_goes_on_from_its_checkpoint_to_the_released_weights(archive, stage, capsys):
    folder = f"in_{stage}"
    [last] = Path(folder).rglob("last.ckpt")
    first = mark_first_epoch(last)
    run = resume(folder)
    released = run_in("finished")

    curve = curve_of(last.parent)
    assert curve[0] == first and not last.exists()
    for point, expected in zip(curve, curve_of(Path("finished", *last.parts[1:-1])), strict=True):
        assert point.get("episodes") == expected.get("episodes")
        numbers = numbers_in(expected)
        assert {name: point[name] for name in numbers} == pytest.approx(numbers, rel=DRIFT, abs=1e-6)

    kept = "search" if archive.kept_a_gain_within_noise else "target"
    checkpoint = f"finished/{released['stages'][kept]}/model.ckpt"
    weights = weights_in(f"{folder}/{run['stages']['target']}/model.ckpt")
    torch.testing.assert_close(weights, weights_in(checkpoint), rtol=DRIFT, atol=1e-4)

    if archive.kept_a_gain_within_noise:
        assert any("searched weights were kept" in note for note in run["notes"])
        capsys.readouterr()
        main(["test", *CONFIG, "--ckpt_path", checkpoint])
        released = json.loads(capsys.readouterr().out)
    assert archive.score(run) == pytest.approx(archive.score(released), rel=DRIFT)


@for_each(TAPPED)
def test_a_search_for_taps_that_had_not_run_keeps_the_split_and_scores_soundly(archive):
    """Today's search may find other weights. A constant answer is over twice as far from perfect."""
    run = resume("in_search")
    released = run_in("finished")

    assert split_in("in_search") == split_in("finished")
    if read_json("finished/results.json")["mode"] == "max":
        assert run["test_full"] >= released["test_full"] - 0.1
    else:
        assert run["test_full"] <= 1.25 * released["test_full"]


@for_each(TAPPED)
def test_a_run_that_stopped_before_its_test_gets_the_released_model(archive):
    """The stages' checkpoints say whether their outputs are calibrated already."""
    released = run_in("finished")
    split = split_in("finished")
    weights = weights_in("finished/model.ckpt")
    for name in ("results.json", "model.ckpt", "model.safetensors", f"{released['folder']}/result.json"):
        Path("finished", name).unlink()
    run = resume("finished")

    assert split_in("finished") == split
    assert run["test_full"] == pytest.approx(released["test_full"], rel=ROUNDING)
    torch.testing.assert_close(weights_in("finished/model.ckpt"), weights)
