"""The manual's Python snippets run, each page's in order, and its links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from pstl_lightning import ImageClassifier, ParameterSearch
from pstl_lightning.transfer.storage.export import export_program
from pstl_lightning.transfer.storage.weights import export_safetensors
from tests.image_samples import mnist_files
from tests.text_samples import needs_text_export, text_table, tiny_backbone
from tests.toys import QUIET, Classifier, loader, mean_loss

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_mnist(folder):
    folder.mkdir(parents=True)
    images, labels = (
        np.random.default_rng(0).integers(256, size=(200, 28, 28), dtype="u1"),
        np.arange(200) % 10,
    )
    for part in ("train", "t10k"):
        for name, content in mnist_files(part, images, labels).items():
            (folder / name).write_bytes(content)


def run_page(name, **given):
    names = {"__name__": __name__, **given}
    for snippet in snippets(ROOT / name):
        exec(snippet, names)
    return names


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("pytorch_lightning.utilities.apply_func", None)


def test_reuse(tmp_path, recwarn):
    """`recwarn` holds back the warnings of Bolts, whose classes the other test processes cannot import."""
    write_mnist(tmp_path / "data" / "MNIST" / "raw")
    names = run_page("docs/reuse.md")
    assert names["search"].history[-1]["fitness"] < 0.3
    assert [run["method"] for run in names["results"]["runs"]] == ["finetune", "search"] * 3
    assert names["trainer"].global_step == 2
    assert type(names["trainer"].datamodule).__module__.startswith("pl_bolts")


def test_readme():
    names = run_page("README.md", module=Classifier(), train_loader=loader(), val_loader=loader(30, seed=1))
    assert names["trainer"].callback_metrics["val_loss"] < 0.5


def test_a_new_strategy():
    module, search = Classifier(), ParameterSearch(run_page("docs/extending.md")["Jitter"]())
    before = mean_loss(module, loader())
    pl.Trainer(max_epochs=10, callbacks=[search], **QUIET).fit(module, loader())
    assert mean_loss(module, loader()) == pytest.approx(search.history[-1]["fitness"])
    assert search.history[-1]["fitness"] < before


def test_images(tmp_path):
    training, onnx, pt2, loading = snippets(ROOT / "docs" / "images.md")
    names = {}
    exec(training, names)
    assert names["trainer"].callback_metrics["test_accuracy"] > 0.3

    module = ImageClassifier("timm/resnet18", pretrained=False, classes=["cat", "dog"])
    export_safetensors(module, tmp_path / "runs" / "photos" / "model.safetensors")
    exec(loading, names)
    assert names["classes"] == ["cat", "dog"]
    assert names["network"].fc.weight.equal(module.network.fc.weight)

    for name, snippet in (("model.onnx", onnx), ("model.pt2", pt2)):
        export_program(names["model"], tmp_path / name)
        exec(snippet, names)
    own = names["model"](torch.zeros(1, 3, 16, 16)).softmax(1)
    torch.testing.assert_close(names["probabilities"], own)
    assert names["answer"] == names["model"].classes[own.argmax()]


def test_the_search_lowers_a_cost_that_fine_tuning_cannot_follow():
    costs = runpy.run_path(str(ROOT / "examples" / "decision_costs.py"))["compare"](100)
    assert costs["searched"] < costs["fine-tuned"] < costs["source"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_texts(tmp_path):
    serving, training = snippets(ROOT / "docs" / "texts.md")
    text_table().to_csv("questions.csv", index=False)
    names = {}
    exec(training.replace("intfloat/e5-small-v2", tiny_backbone("encoder")), names)
    assert names["trainer"].callback_metrics["test_accuracy"] > 0.8

    needs_text_export()
    export_program(names["model"], tmp_path / "model.onnx")
    exec(serving, names)
    torch.testing.assert_close(
        torch.from_numpy(names["logits"]), names["model"](names["texts"]), atol=1e-3, rtol=1e-3
    )
