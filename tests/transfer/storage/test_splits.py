"""A seed that an earlier release began stays on one split, though today's code would draw another."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from pstl_lightning.datamodules.health import datamodule as health
from pstl_lightning.datamodules.supervised import datamodule as images
from tests.test_configs import write_cohort


def as_an_earlier_release(project, monkeypatch, home, unfinished, **changes):
    """Run a comparison whose split comes from another seed, and take away what only today's code writes."""
    with monkeypatch.context() as patch:
        for name, value in (changes or {"run_seed": lambda: 7}).items():
            patch.setattr(home, name, value)
        runs = project.run("compare", "out")
    for name in ("settings.json", "data.json", f"{unfinished}/result.json"):
        Path("out/seed0", name).unlink()
    for path in Path("out/seed0", unfinished).rglob("*.ckpt"):
        path.unlink()
    return runs


@pytest.fixture
def photos(project):
    random = np.random.default_rng(0)
    for at in range(40):
        Path("photos", "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(255, size=(8, 8, 3), dtype="u1")).save(
            f"photos/{'ab'[at % 2]}/{at}.png"
        )
    config = {
        "model": {"class_path": "ImageClassifier", "init_args": {"image_size": 8, "learning_rates": [0.01]}},
        "source": {"class_path": "HandwrittenDigitsDataModule", "init_args": {"train_size": 40}},
        "data": {
            "class_path": "ImageFolderDataModule",
            "init_args": {"data_dir": "photos", "split": "enough"},
        },
        "trainer": {"max_epochs": 1},
    }
    project.config.write_text(yaml.safe_dump(config | {"seeds": 1, "methods": ["scratch", "linear_probe"]}))
    return project


def held_out(run):
    return torch.load(Path("out", run["checkpoint"]))["ImageFolderDataModule"]["full_test"].tolist()


def test_new_rows_take_the_stored_split_at_every_later_resume(photos, monkeypatch):
    stored = held_out(as_an_earlier_release(photos, monkeypatch, images, "linear_probe")[0])

    for _ in range(2):
        assert list(map(held_out, photos.run("compare", "out", "--resume=true"))) == [stored, stored]
        for path in Path("out/seed0").glob("*/model.ckpt"):
            path.unlink()


def test_no_row_joins_those_that_tested_on_what_is_now_known_for_a_copy(photos, monkeypatch, refused):
    as_an_earlier_release(photos, monkeypatch, images, "linear_probe")
    in_pairs = lambda samples, *_: np.arange(samples) // 2  # noqa: E731
    monkeypatch.setattr(images, "link", in_pairs)

    assert "Cannot add methods to seed 0" in refused(photos.run, "compare", "out", "--resume=true")


def test_changed_labels_are_refused_where_only_a_checkpoint_knows_them(photos, monkeypatch, refused):
    as_an_earlier_release(photos, monkeypatch, images, "linear_probe")
    Path("photos/a/0.png").rename("photos/b/0.png")

    assert "the data changed" in refused(photos.run, "compare", "out", "--resume=true")


@pytest.mark.parametrize("finished", ["scratch", "median"])
def test_a_cohorts_rows_share_a_split_whether_or_not_one_was_saved(project, monkeypatch, finished):
    write_cohort(Path("cohort"))
    files = {"features": "cohort/survey.csv", "outcomes": "cohort/outcomes.csv"}
    config = {"model": "OutcomeRegressor", "data": {"class_path": "HealthDataModule", "init_args": files}}
    config |= {"methods": [finished, "ridge"], "seeds": 1, "trainer": {"max_epochs": 1}}
    project.config.write_text(yaml.safe_dump(config))
    old, today = (
        [run["test_full"] for run in runs]
        for runs in (
            as_an_earlier_release(project, monkeypatch, health, "ridge"),
            project.run("compare", "new"),
        )
    )

    resumed = [run["test_full"] for run in project.run("compare", "out", "--resume=true")]
    assert old != today and resumed == (old if finished == "scratch" else today)
