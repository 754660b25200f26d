"""Every shipped config goes through the real CLI, on tiny data in the real file formats."""

import bz2
import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import yaml

from pstl_lightning import cli
from pstl_lightning.transfer.config.files import shipped_configs
from tests.chip_samples import sample
from tests.image_samples import mnist_files, save_arrays, save_folders, stripes
from tests.text_samples import text_table, tiny_backbone

# The W&B config and the sweep add to a task; tests/transfer/test_tracking.py runs them.
TASKS = {
    f"configs/{path.relative_to(shipped_configs()).as_posix()}": settings
    for path in sorted(shipped_configs().rglob("*.yaml"))
    if "model" in (settings := yaml.safe_load(path.read_text()))
}
DEFAULT_METHODS = {
    "ImageClassifier": "search",
    "TextClassifier": "search",
    "OutcomeRegressor": "finetune",
    "MacroPlacer": "finetune",
}
SMALL_MODELS = {
    "ImageClassifier": ["--model.learning_rates=[0.001]"],
    "TextClassifier": [],
    "OutcomeRegressor": ["--model.learning_rates=[0.001]", "--model.hidden_size=8"],
    "MacroPlacer": [
        "--model.episodes=8",
        "--model.source_episodes=2",
        "--model.start_ups=2",
        "--model.polish=5",
    ],
}


def write_digits(images):
    (images / "MNIST/raw").mkdir(parents=True)
    for seed, (mnist, usps) in enumerate((("train", "usps.bz2"), ("t10k", "usps.t.bz2"))):
        pixels, labels = stripes([6] * 10, seed, size=28)
        for name, content in mnist_files(mnist, pixels[..., 0], labels).items():
            (images / "MNIST/raw" / name).write_bytes(content)
        lines = [
            " ".join(
                [str(label + 1), *(f"{i}:{value / 127.5 - 1:.3f}" for i, value in enumerate(picture.flat, 1))]
            )
            for picture, label in zip(pixels[:, 6:22, 6:22, 1], labels, strict=True)
        ]
        (images / usps).write_bytes(bz2.compress("\n".join(lines).encode()))


def write_cohort(folder):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    subjects = pd.Index([f"S{number}" for number in range(60)], name="sample_id")
    pd.DataFrame(random.normal(size=(60, 3)), subjects, ["age", "weight", "height"]).to_csv(
        folder / "survey.csv"
    )
    pd.DataFrame(random.normal(size=(60, 2)), subjects, ["first", "second"]).to_csv(folder / "outcomes.csv")
    sites = pd.Index([f"cg{number:08}" for number in range(30)], name="ID_REF")
    pd.DataFrame(random.uniform(size=(30, 60)), sites, subjects).to_csv(folder / "methylation.csv.gz")


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_digits(root / "images")
    for seed, name in enumerate(("cifar10-train", "cifar10-test", "stl10-train", "stl10-test")):
        classes = ("bird", "automobile", "frog") if "cifar" in name else ("car", "bird", "monkey")
        save_arrays(root / f"images/{name}.npz", classes=classes, seed=seed)
    save_folders(root / "my_images", counts=(30, 30))
    text_table().to_csv(root / "my_texts.csv", index=False)
    for cohort in ("tcga_brca", "gse74193_brain"):
        write_cohort(root / "health" / cohort)
    for seed, design in enumerate(("ariane", "ariane133", "ibm01")):
        sample(seed).write(root / "chips" / design)
    safetensors.torch.save_file(timm.create_model("resnet18").state_dict(), root / "resnet18.safetensors")
    return root


def shrink(settings):
    model = settings["model"]
    args = ["--trainer.max_epochs=1", "--stages.search.max_epochs=1", *SMALL_MODELS[model["class_path"]]]
    if "resnet18" in model.get("init_args", {}).get("backbone", ""):
        args += ["--model.image_size=32", "--model.pretrained=false", "--source_weights=resnet18.safetensors"]
    if model["class_path"] == "TextClassifier":
        args += [f"--model.backbone={tiny_backbone('encoder')}"]
    if "search" not in settings:
        args += ["--search.samples=60", "--search.steps=2"]
    for section in settings.keys() & {"source", "data"}:
        if settings[section]["class_path"].endswith("NetlistDataModule"):
            args += [f"--{section}.batch_size=2", f"--{section}.test_episodes=1"]
        else:
            args += [f"--{section}.train_size=30", f"--{section}.test_size=10"]
    return args


@pytest.mark.parametrize("config", TASKS)
def test_a_shipped_config_fits_from_any_folder(config, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSTL_DATA", str(data_root))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    cli.main(["fit", "--config", config, *shrink(TASKS[config]), "--output", "out"])

    [run] = json.loads(Path("out/results.json").read_text())["runs"]
    assert run["method"] == TASKS[config].get("method", DEFAULT_METHODS[TASKS[config]["model"]["class_path"]])
    assert None not in (run["test"], run["test_full"], run["validation"]), "a score is not finite"
    for stage in run["stages"].values():
        [curve] = json.loads(Path("out", stage, "stage.json").read_text())["curves"].values()
        assert curve and len(curve[-1]) > 1, f"{stage} ran no epoch, or logged no finite value"
    assert "data:image/png" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("config", "methods", "columns"),
    [
        ("configs/images/cifar10_stl10.yaml", "[zero_shot,lp_ft]", {"file", "class", "probability"}),
        ("configs/texts/table.yaml", "[zero_shot,lp_ft]", {"row", "class", "probability"}),
        ("configs/health/tcga_brca.yaml", "[zero_shot,finetune,ridge]", {"first", "second"}),
        ("configs/chips/ariane133_ibm01.yaml", "[zero_shot,finetune,restarts]", {"node", "x", "y"}),
    ],
)
def test_each_domain_compares_and_uses_what_it_saved(
    config, methods, columns, data_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSTL_DATA", str(data_root))
    small = ["--config", config, *shrink(TASKS[config])]
    cli.main(["compare", *small, "--seeds=1", "--seed_everything=2", f"--methods={methods}", "--output=out"])

    for run in json.loads(Path("out/results.json").read_text())["runs"][:2]:
        capsys.readouterr()
        cli.main(["test", *small, "--ckpt_path", f"out/{run['checkpoint']}"])
        scores = json.loads(capsys.readouterr().out)
        assert (scores["test"], scores["test_full"]) == (run["test"], run["test_full"])

    cli.main(
        ["predict", "--config=out/config.yaml", f"--ckpt_path=out/{run['checkpoint']}", "--output=new.csv"]
    )
    predictions = list(csv.DictReader(Path("new.csv").read_text().splitlines()))
    assert len(predictions) > 10 and columns <= predictions[0].keys()
