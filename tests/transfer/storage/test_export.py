"""ONNX and ``.pt2`` files give what ``predict`` does, in a process that cannot import this package."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms.functional import normalize
from transformers import BertConfig, BertForSequenceClassification

from pstl_lightning import InputError, add_taps, cli
from pstl_lightning.networks.backbones.images import TimmBackbone
from pstl_lightning.transfer.storage import export
from pstl_lightning.transfer.storage.export import export_program
from tests.health_samples import Study
from tests.transfer.plain import Net

ELSEWHERE = """
import json, sys
sys.modules.update(dict.fromkeys(["pstl_lightning", "pytorch_lightning", "timm"]))
import numpy as np, onnxruntime, torch

inputs, keys = np.load("inputs.npy"), sys.argv[1:]
session, extra = onnxruntime.InferenceSession("model.onnx"), dict.fromkeys(keys, "")
program = torch.export.load("model.pt2", extra_files=extra).module()
found, name = [], session.get_inputs()[0].name
for metadata, run in [
    (session.get_modelmeta().custom_metadata_map, lambda x: session.run(None, {name: x})[0]),
    (extra, lambda x: program(torch.from_numpy(x)).detach().numpy()),
]:
    outputs = np.concatenate([run(inputs[:1]), run(inputs[1:])])
    found.append([outputs.tolist(), *(json.loads(metadata[key]) for key in keys)])
print(json.dumps(found))
"""


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TimmBackbone, "_download", lambda self: self.build(2))


def call(command, *args):
    cli.main([command, "--config=task.yaml", *args])


def fit(model, data, *args):
    Path("task.yaml").write_text(json.dumps({"model": model, "data": data, "trainer": {"max_epochs": 1}}))
    call("fit", "--output=out", *args)


def fit_images(backbone, *args):
    """The class is a tint that a fifth of the images have wrong, so no probability is near 1."""
    random = np.random.default_rng(0)
    for index in range(60):
        pixels = random.integers(0, 200, (32, 32, 3), dtype="u1")
        pixels[..., (index + (index % 5 == 0)) % 3] += 24
        (folder := Path("images", ("ant", "bee", "cat")[index % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    model = {"class_path": "ImageClassifier", "init_args": {"backbone": backbone, "image_size": 32}}
    data = {"class_path": "ImageFolderDataModule", "init_args": {"data_dir": "images", "augment": 0}}
    fit(model, data, *args)


def predicted(*args):
    call("predict", "--ckpt_path=out/model.ckpt", "--output=predicted.csv", *args)
    return pd.read_csv("predicted.csv")


def pixels_of(table):
    return np.stack([Image.open(file) for file in table["file"]]).transpose(0, 3, 1, 2) / 255


def run_elsewhere(inputs, *keys):
    """Return, for each format, the outputs and the metadata under ``keys``."""
    for name in ("model.onnx", "model.pt2"):
        call("export", "--ckpt_path=out/model.ckpt", f"--output={name}")
    np.save("inputs.npy", inputs.astype(np.float32))
    done = subprocess.run([sys.executable, "-c", ELSEWHERE, *keys], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("backbone", ["timm/test_resnet", "timm/test_vit"])
def test_a_tapped_image_model_gives_the_predictions(backbone):
    fit_images(backbone, "--method=search")
    assert load_file("out/model.safetensors")["tap_weight"].any()
    table = predicted()
    assert table["probability"].min() < 0.99

    for logits, classes, how in run_elsewhere(pixels_of(table), "classes", "preprocessing"):
        probability, best = torch.tensor(logits).softmax(1).max(1)
        assert [classes[index] for index in best] == table["class"].tolist()
        assert probability.tolist() == pytest.approx(table["probability"].tolist(), abs=2e-3)
        assert (how["size"], how["mean"], how["std"]) == (32, [0, 0, 0], [1, 1, 1])


def test_a_tapped_model_comes_back_whole_and_timm_refuses_it(capsys):
    fit_images("timm/test_resnet", "--method=search")
    [run], table = json.loads(Path("out/results.json").read_text())["runs"], predicted()
    with pytest.raises(RuntimeError, match="tap_weight"):
        timm.create_model("test_resnet", num_classes=3).load_state_dict(load_file("out/model.safetensors"))

    capsys.readouterr()
    call("test", "--ckpt_path=out/model.ckpt")
    assert json.loads(capsys.readouterr().out)["test_full"] == run["test_full"] > 0.5
    call("fit", "--source_weights=out/model.safetensors", "--method=zero_shot", "--output=again")
    first, again = (load_file(f"{folder}/model.safetensors")["tap_weight"] for folder in ("out", "again"))
    torch.testing.assert_close(again / again.norm(), first / first.norm())
    call("predict", "--ckpt_path=again/model.ckpt", "--output=again.csv")
    assert pd.read_csv("again.csv")["class"].equals(table["class"])
    with pytest.raises(SystemExit):
        call("test", "--ckpt_path=out/model.ckpt", "--model.taps=false")


@pytest.mark.parametrize(
    "options",
    [("--method=finetune", "--model.learning_rate=1e-3"), ("--method=search", "--model.taps=false")],
)
def test_without_moved_taps_timm_loads_the_model_that_predicts(options, on_cpu):
    fit_images("timm/test_resnet", *options)
    network, table = timm.create_model("test_resnet", num_classes=3).eval(), predicted()
    network.load_state_dict(load_file("out/model.safetensors"))
    how = json.loads(safe_open("out/model.safetensors", "pt").metadata()["preprocessing"])
    images = normalize(torch.tensor(pixels_of(table)).float(), how["mean"], how["std"])
    assert network(images).softmax(1).amax(1).tolist() == pytest.approx(
        table["probability"].tolist(), abs=1e-4
    )


def fit_study(features, *args):
    study = Study.simulate("study")
    data = {"class_path": "HealthDataModule", "init_args": study.files(features)}
    fit({"class_path": "OutcomeRegressor"}, data, "--method=scratch", "--model.learning_rate=1e-2", *args)
    return study


def test_a_methylation_model_reads_betas_and_names_nobody():
    study = fit_study("methylation.csv")
    table = predicted().set_index("sample_id").loc[study.betas.index]
    betas = study.betas.to_numpy().copy()
    betas[-1, 4] = np.nan

    for outputs, cpgs, outcomes in run_elsewhere(betas, "cpgs", "outcomes"):
        assert cpgs == list(study.betas.columns) and np.isnan(outputs[-1]).all()
        np.testing.assert_allclose(outputs[:-1], table[outcomes][:-1], rtol=1e-4)
    with zipfile.ZipFile("model.pt2") as archive:
        contents = [Path("model.onnx").read_bytes(), *map(archive.read, archive.namelist())]
    for private in (*study.betas.index, str(Path(cli.__file__).parent)):
        assert not any(private.encode() in content for content in contents)


def test_a_survey_model_is_refused_with_the_remedy(refused):
    fit_study("survey.csv")
    assert ".safetensors" in refused(call, "export", "--ckpt_path=out/model.ckpt", "--output=model.onnx")


@pytest.mark.parametrize("example", [torch.ones(1, 6), {"points": torch.ones(4, 6)}])
def test_a_plain_module_is_traced_on_its_example_without_dropout(example):
    module, points = Net(), torch.randn(7, 6)
    module.example_input_array = example
    export_program(module, Path("model.onnx"))
    [found] = onnxruntime.InferenceSession("model.onnx").run(None, {"points": points.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), module.eval()(points))


class Reader(Net):
    def __init__(self):
        super().__init__()
        config = BertConfig(
            vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
        )
        self.layers = add_taps(BertForSequenceClassification(config))
        self.layers.tap_weight.normal_()
        self.example_input_array = {"ids": torch.full((2, 8), 5), "mask": torch.ones(2, 8).long()}

    def forward(self, ids, mask):
        return self.layers(input_ids=ids, attention_mask=mask).logits


def test_a_plain_module_s_tokens_may_have_any_length():
    module = Reader()
    for name in ("model.onnx", "model.pt2"):
        export_program(module, Path(name))
    session, program = onnxruntime.InferenceSession("model.onnx"), torch.export.load("model.pt2").module()
    for length in (3, 30):
        ids, mask = (
            torch.randint(1, 9, (4, length)),
            (torch.arange(length) < torch.arange(2, 6)[:, None]).long(),
        )
        [found] = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
        for outputs in (torch.from_numpy(found), program(ids=ids, mask=mask)):
            torch.testing.assert_close(outputs, module(ids, mask), atol=1e-3, rtol=1e-3)


class Looping(nn.Module):
    def forward(self, steps):
        return sum(steps[:, step] * step for step in range(steps.shape[1]))


def test_a_length_that_cannot_be_traced_stays_the_example_s(caplog):
    module, steps = Net(), torch.randn(5, 6, 3)
    module.layers, module.example_input_array = Looping(), steps
    export_program(module, Path("model.pt2"))
    torch.testing.assert_close(torch.export.load("model.pt2").module()(steps), module(steps))
    assert "takes only the example's" in caplog.text


def test_weights_too_large_for_one_onnx_file_lie_beside_it(monkeypatch):
    monkeypatch.setattr(export, "_MOST_ONNX_BYTES", 1000)
    module, points = Net(), torch.randn(3, 100)
    module.layers, module.example_input_array = nn.Linear(100, 100), points
    export_program(module, Path("out/model.onnx"))
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.onnx", "model.onnx.data"]
    [found] = onnxruntime.InferenceSession("out/model.onnx").run(None, {"points": points.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), module(points))


class Branching(nn.Module):
    def forward(self, points):
        return points if points.sum() > 0 else -points


class OtherWhenTraced(nn.Module):
    def forward(self, points):
        return points + (1 if torch.compiler.is_compiling() else 2)


@pytest.mark.parametrize(
    ("layers", "example", "message"),
    [
        (nn.Identity(), None, "Set its example_input_array"),
        (Branching(), torch.ones(2, 6), "cannot be exported.*export_model"),
        (OtherWhenTraced(), torch.ones(2, 6), "other outputs"),
    ],
)
def test_what_cannot_be_traced_truly_is_not_written(layers, example, message):
    module = Net()
    module.layers, module.example_input_array = layers, example
    with pytest.raises(InputError, match=message):
        export_program(module, Path("model.pt2"))
    assert not list(Path().iterdir())
