"""The image domain through the real command line."""

import csv
import json
from pathlib import Path

import pytest
import timm
import torch
import yaml
from safetensors.torch import load_file
from sklearn.metrics import accuracy_score

from pstl_lightning import cli, datamodules
from pstl_lightning.datamodules import MNISTDataModule, USPSDataModule
from pstl_lightning.networks.backbones.images import TimmBackbone
from tests.image_samples import save_arrays, save_folders, stripes

CONFIGS = Path(__file__).parents[3] / "configs"
BRIEF = ["--trainer.max_epochs=1", "--stages.source.max_epochs=1", "--model.learning_rate=1e-3"]
CLASSES = ("ant", "-1", "=cat")


def run(command, config, *args):
    cli.main([command, "--config", str(config), *map(str, args)])


def results(folder):
    return json.loads((folder / "results.json").read_text())["runs"]


def held_out_classes(config):
    """Return the true class of each held-out image, from a DataModule that no command has touched."""
    spec = yaml.safe_load(Path(config).read_text())["data"]
    data = getattr(datamodules, spec["class_path"].rpartition(".")[2])(**spec["init_args"])
    return [data.classes[label] for _, labels in data.full_test_dataloader() for label in labels]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """Synthetic data in place of each public set, and a random network in place of the hub's."""
    root = tmp_path / "data/images"
    root.mkdir(parents=True)
    for seed, name in enumerate(("cifar10-train", "cifar10-test", "stl10-train", "stl10-test")):
        save_arrays(root / f"{name}.npz", (5, 5, 5), ("car", "cat", "frog" if seed < 2 else "monkey"), seed)
    for seed, kind in ((10, MNISTDataModule), (20, USPSDataModule)):
        for name in kind.files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()

        def load(root, train, download, seed=seed):
            return *stripes((5, 5, 5), seed + train), ("0", "1", "2")

        monkeypatch.setattr(kind, "load", staticmethod(load))
    save_folders(tmp_path / "my_images")
    monkeypatch.setattr(TimmBackbone, "_download", lambda self: timm.create_model("resnet18"))
    monkeypatch.setenv("PSTL_DATA", str(root.parent))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "config",
    [CONFIGS / "quickstart.yaml", CONFIGS / "stochasticnet.yaml", *sorted(CONFIGS.glob("images/*.yaml"))],
    ids=lambda path: path.stem,
)
def test_every_shipped_config_reports_the_accuracy_of_its_predictions(stand_ins, tmp_path, config):
    small = ["--data.train_size=12", "--model.image_size=16", "--method=finetune"]
    run("fit", config, *BRIEF, *small, "--output=out")
    (result,) = results(tmp_path / "out")
    weights = ["--ckpt_path=out/model.ckpt", "--output=predicted.csv"]
    run("predict", "out/config.yaml", *weights)
    predicted = [row["class"] for row in csv.DictReader(Path("predicted.csv").read_text().splitlines())]
    true = held_out_classes("out/config.yaml")
    assert result["test_full"] == pytest.approx(accuracy_score(true, predicted))
    assert (tmp_path / "out" / result["folder"] / "confusion.png").exists()


@pytest.mark.parametrize("strategy", ["Greedy", "Subspace"])
def test_a_search_leaves_absent_connections_absent(stand_ins, tmp_path, strategy):
    options = [
        "--method=search",
        f"--search={strategy}",
        "--stages.search.max_epochs=15",
        "--model.transfer=all",
    ]
    small = ["--data.train_size=15", "--data.val_split=3", "--model.image_size=8"]
    run("fit", CONFIGS / "stochasticnet.yaml", *BRIEF, *small, *options, "--output=out")
    source = torch.load(tmp_path / "out/seed0/source/model.ckpt")["state_dict"]
    searched = load_file(tmp_path / "out/model.safetensors")
    layers = ("conv1", "conv2", "conv3", "hidden")
    assert any(not torch.equal(searched[f"{n}.weight"], source[f"network.{n}.weight"]) for n in layers)
    for layer in layers:
        mask = searched[f"{layer}.weight_mask"]
        assert torch.equal(mask, source[f"network.{layer}.weight_mask"])
        assert not searched[f"{layer}.weight"][mask == 0].any()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A folder with a user's images and config, and their run of seed 3 in ``out``."""
    folder = tmp_path_factory.mktemp("fitted")
    save_folders(folder / "images", (20, 20, 20), CLASSES)
    data = {
        "class_path": "ImageFolderDataModule",
        "init_args": {"data_dir": str(folder / "images"), "augment": 0},
    }
    model = {"class_path": "ImageClassifier", "init_args": {"image_size": 8, "learning_rate": 3e-3}}
    (folder / "task.yaml").write_text(
        json.dumps({"model": model, "data": data, "trainer": {"max_epochs": 8}})
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        run(
            "fit", folder / "task.yaml", "--method=scratch", "--seed_everything=3", "--output", folder / "out"
        )
    return folder


def test_predict_writes_file_class_and_probability(fitted, tmp_path):
    new = save_folders(tmp_path / "new", (1, 1, 1), ("a", "b", "c"), seed=1)
    options = [f"--data.predict_dir={new}", f"--output={tmp_path / 'new.csv'}"]
    run("predict", fitted / "task.yaml", "--ckpt_path", fitted / "out/model.ckpt", *options)
    header, *rows = csv.reader((tmp_path / "new.csv").read_text().splitlines())
    assert header == ["file", "class", "probability"]
    assert [(Path(file).parent.name, name) for file, name, _ in rows] == [
        ("a", "ant"),
        ("b", "-1"),
        ("c", "'=cat"),
    ]
    assert all(0.5 < float(probability) <= 1 for *_, probability in rows)


def test_testing_on_fewer_classes_does_not_remove_the_others_outputs(fitted, tmp_path, capsys):
    # What is called -1 here looks like a cat, and only a head without cats could call it -1.
    save_folders(tmp_path / "train", (9, 0, 9), ("ant", "", "-1"), seed=1)
    save_folders(tmp_path / "test", (1, 0, 3), ("ant", "", "-1"), seed=2)
    run("test", fitted / "task.yaml", "--ckpt_path", fitted / "out/model.ckpt", f"--data.data_dir={tmp_path}")
    scores = json.loads(capsys.readouterr().out)
    assert scores["test_full"] == 0.25
    assert scores["logged"]["test_loss"] > 1


@pytest.mark.parametrize("file", ["model.ckpt", "model.safetensors"])
def test_saved_weights_come_back_as_a_source(fitted, tmp_path, file):
    options = ["--method=zero_shot", "--seed_everything=3", "--output", tmp_path / "out"]
    run("fit", fitted / "task.yaml", "--source_weights", fitted / "out" / file, *options)
    assert results(tmp_path / "out")[0]["test_full"] == results(fitted / "out")[0]["test_full"] == 1


def test_an_unreadable_image_stops_the_run_before_it_starts(fitted, tmp_path, capsys):
    (save_folders(tmp_path / "images") / "ant/broken.jpg").write_text("not a picture")
    options = [f"--data.data_dir={tmp_path / 'images'}", "--method=scratch", "--output", tmp_path / "out"]
    with pytest.raises(SystemExit):
        run("fit", fitted / "task.yaml", *options)
    assert "broken.jpg" in capsys.readouterr().err and not (tmp_path / "out").exists()
