"""The baselines that release 0.2.0 trained can be paired with today's runs, since the splits are the same."""

import json
from pathlib import Path

import pytest
from pytorch_lightning import seed_everything

from pstl_lightning import ImageFolderDataModule, STL10DataModule

SPLITS = (Path(__file__).parents[2] / "benchmarks/results/pretrained_splits.jsonl").read_text().splitlines()


@pytest.mark.parametrize("stored", list(map(json.loads, SPLITS)), ids=lambda stored: stored["task"])
def test_a_seed_draws_the_stored_split(stored, real_data):
    seed_everything(stored["seed"])
    task, size = stored["task"], {"train_size": stored["labels"]}
    data = STL10DataModule(**size) if task == "stl10" else ImageFolderDataModule(f"images/{task}", **size)
    data.setup("fit")
    assert data.fingerprint() == stored["fingerprint"]
    assert [data.indices.train.tolist(), data.indices.val.tolist()] == [stored["train"], stored["val"]]
