"""Weights as other programs save them."""

import argparse
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from lightning_fabric.utilities.data import AttributeDict
from pytorch_lightning import LightningModule
from torch import nn
from torchvision import models

from pstl_lightning.errors import InputError
from pstl_lightning.modules import ImageClassifier
from pstl_lightning.transfer.storage.weights import Weights

LIGHTNING = {"pytorch-lightning_version": "2.5.0"}
NETWORK = timm.create_model("test_resnet", num_classes=3).state_dict()


@dataclass
class Settings:
    rate: float = 0.1

    def __setstate__(self, state):
        raise AssertionError("The file's own class was used.")


class Shell:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        self.net.register_buffer("lowest", torch.tensor(torch.inf))


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def zeroed(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def load(content, module, **options):
    torch.save(content, "weights.pth", **options)
    Weights.read(Path("weights.pth")).load_into(module)
    return module


def classifier():
    return ImageClassifier("timm/test_resnet", pretrained=False)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


FORMS = {
    "timm's script": lambda it: {
        "epoch": 1,
        "state_dict": it,
        "args": argparse.Namespace(lr=0.1, out=Path("a")),
    },
    "a tutorial": lambda it: {
        "model_state_dict": it,
        "loss": torch.tensor(0.3),
        "best": np.float64(0.9),
        "curve": np.ones(2),
    },
    "beside its average": lambda it: {"model_ema": zeroed(it), "model": it},
    "an unusual key": lambda it: {"student": it, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    "two keys deep": lambda it: {"state": {"net": under("module.", it)}},
    "objects": lambda it: {
        "model": it,
        "own": Settings(),
        "a": AttributeDict(b=1),
        "log": defaultdict(list, a=[1]),
    },
    "a weighted loss": lambda it: {
        "state_dict": under("model.", it) | {"criterion.weight": torch.ones(3)},
        **LIGHTNING,
    },
    "compiled inside": lambda it: {"state_dict": under("encoder._orig_mod.", it), **LIGHTNING},
    "with a teacher": lambda it: {
        "state_dict": under("teacher.", zeroed(it)) | under("model.", it),
        **LIGHTNING,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_network_is_found_however_it_was_saved(form):
    torch.testing.assert_close(load(FORMS[form](NETWORK), classifier()).export_weights()[0], dict(NETWORK))
    own = Own().net.state_dict()
    torch.testing.assert_close(load(FORMS[form](own), Own()).net.state_dict(), own)


def test_a_file_from_before_torch_1_6_loads_with_its_arguments():
    content = {"state_dict": NETWORK, "args": argparse.Namespace(lr=0.1), "best": np.float32(1)}
    module = load(content, classifier(), _use_new_zipfile_serialization=False)
    assert torch.equal(module.network.fc.weight, NETWORK["fc.weight"])


@pytest.mark.parametrize("compiled", ["file", "module"])
def test_compiling_a_part_does_not_change_its_names(compiled):
    saved, module = Own(), Own()
    holder = saved if compiled == "file" else module
    holder.net = torch.compile(holder.net)
    load({"state_dict": saved.state_dict(), **LIGHTNING}, module)
    assert all(map(torch.equal, module.parameters(), saved.parameters()))


def test_torchvisions_published_densenet_names_fit():
    tensors = models.densenet121(num_classes=3).state_dict()
    published = {re.sub(r"(layer\d+\.(?:norm|conv))(\d)", r"\1.\2", name): it for name, it in tensors.items()}
    assert "features.denseblock1.denselayer1.norm.1.weight" in published
    module = load(published, ImageClassifier("torchvision/densenet121", pretrained=False))
    torch.testing.assert_close(module.export_weights()[0], dict(tensors))


def test_a_head_behind_dropout_and_the_saved_class_names_are_kept():
    tensors = {name.replace("fc.", "fc.1."): it for name, it in NETWORK.items()}
    module = load({"model": tensors, "class_to_idx": {"cat": 2, "ant": 1, "bee": 0}}, classifier())
    module.set_outputs(["ant", "bee", "cat"])
    assert torch.equal(module.network.fc.weight, NETWORK["fc.weight"][[1, 0, 2]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": NETWORK, "extra": Shell()}, "could run code"),
        (nn.Linear(2, 2), "whole pickled model"),
        ({"student": NETWORK, "teacher": NETWORK}, "under student and teacher"),
        (under("a.", NETWORK) | under("b.", NETWORK), "more than once"),
        (NETWORK | {"layer1.1.conv1.weight": torch.ones(1)}, "it has no layer1.1.conv1.weight"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(content, message):
    with pytest.raises(InputError, match=f"weights.pth.*{message}"):
        load(content, classifier())
    assert not Path("sprung").exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["net.0.weight", "net.1.running_var"])
def test_non_finite_weights_are_refused_for_any_module(name, value):
    tensors = Own().state_dict()
    tensors[name][0] = value
    with pytest.raises(InputError, match=f"weights.pth.*NaN or infinity in {name}"):
        load(tensors, Own())


def test_a_lenient_module_still_needs_some_name_to_match():
    module = Own()
    module.strict_loading = False
    with pytest.raises(InputError, match="do not fit"):
        load(NETWORK, module)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried")]
)
def test_running_out_of_memory_is_not_called_damage(monkeypatch, error):
    def fail(*args, **options):
        raise error

    torch.save(NETWORK, "a.pth")
    safetensors.torch.save_file(NETWORK, "a.safetensors")
    monkeypatch.setattr(torch, "load", fail)
    monkeypatch.setattr(safetensors.torch, "load_file", fail)
    for name in ("a.pth", "a.safetensors"):
        with pytest.raises(InputError, match=f"not enough memory for {name}"):
            Weights.read(Path(name))
