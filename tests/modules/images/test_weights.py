"""Weights that leave ``ImageClassifier`` for other libraries, and that come from them."""

import json

import numpy as np
import pytest
import timm
import torch
from pytorch_lightning import seed_everything
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision import models

from pstl_lightning.datamodules import ArrayDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.modules import ImageClassifier
from pstl_lightning.networks.backbones.images import TimmBackbone
from pstl_lightning.transfer.storage.weights import Weights
from tests.image_samples import array_data, quiet_trainer, stripes


class PlainCifarNet(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 32, 5, padding=2), nn.Conv2d(32, 64, 5, padding=2)
        self.hidden, self.head = nn.Linear(4096, 256), nn.Linear(256, num_classes)

    def forward(self, x):
        for conv in (self.conv1, self.conv2):
            x = torch.max_pool2d(conv(x).relu(), 2)
        return self.head(self.hidden(x.flatten(1)).relu())


PLAIN = {
    "cifarnet": PlainCifarNet,
    "timm/test_resnet": lambda count: timm.create_model("test_resnet", num_classes=count),
    "torchvision/shufflenet_v2_x0_5": lambda count: models.shufflenet_v2_x0_5(num_classes=count),
}


@pytest.fixture
def hub(monkeypatch):
    """Stand in for the hub with a random network, and count the downloads."""
    published, downloads = timm.create_model("test_resnet").eval(), []
    monkeypatch.setattr(TimmBackbone, "_download", lambda self: (downloads.append(self), published)[1])
    return published, downloads


@pytest.mark.parametrize("backbone", PLAIN)
def test_exported_weights_run_in_plain_code_and_come_back(tmp_path, backbone):
    module = ImageClassifier(backbone, pretrained=False, image_size=32)
    quiet_trainer().fit(module, array_data(tmp_path))
    tensors, metadata = module.export_weights()
    save_file(tensors, tmp_path / "model.safetensors", metadata)

    plain, images = PLAIN[backbone](len(json.loads(metadata["classes"]))).eval(), torch.rand(2, 3, 32, 32)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    mean, std = (torch.tensor(json.loads(metadata["preprocessing"])[key]) for key in ("mean", "std"))
    torch.testing.assert_close(
        plain((images - mean.view(3, 1, 1)) / std.view(3, 1, 1)), module.eval()(images)
    )

    back = ImageClassifier(backbone)
    back.import_weights(load_file(tmp_path / "model.safetensors"), metadata)
    assert back.classes == ["ant", "bee", "cat"]
    assert torch.equal(back.eval()(images), module(images))


@pytest.mark.parametrize(
    ("outputs", "prefix", "kept"), [(3, "", True), (7, "module.", False), (0, "", False)]
)
def test_a_plain_file_keeps_its_body_and_gets_a_new_head_if_the_count_differs(
    tmp_path, outputs, prefix, kept
):
    plain = PLAIN["timm/test_resnet"](outputs)
    module = ImageClassifier("timm/test_resnet", image_size=32)
    module.import_weights({prefix + name: tensor for name, tensor in plain.state_dict().items()}, {})
    module.adapt_to(array_data(tmp_path))
    assert torch.equal(module.network.layer1[0].conv1.weight, plain.layer1[0].conv1.weight)
    assert len(module.network.fc.weight) == 3
    assert (outputs > 0 and torch.equal(module.network.fc.weight, plain.fc.weight[:3])) == kept


def test_weights_that_do_not_fit_are_named():
    tensors, metadata = ImageClassifier(classes=3).export_weights()
    for module, weights, meta, message in (
        (ImageClassifier("stochasticnet"), tensors, metadata, "backbone to cifarnet"),
        (ImageClassifier("stochasticnet"), tensors, {}, "they lack conv1.weight_mask"),
        (ImageClassifier(image_size=16), tensors, metadata, "images of 32 pixels"),
        (ImageClassifier(image_size=16), tensors, {}, r"hidden.weight has shape \(256, 4096\)"),
        (ImageClassifier(), {**tensors, "conv1.bias": torch.full((32,), torch.nan)}, {}, "NaN"),
        (ImageClassifier(), tensors, {"classes": '["ant"]'}, "list of 3 names"),
    ):
        with pytest.raises(InputError, match=message):
            module.import_weights(weights, meta)


def test_pretrained_weights_start_every_method_but_scratch(tmp_path, hub):
    data = array_data(tmp_path)
    for method, rates in (("finetune", (7e-4, 2e-3)), ("scratch", (3e-4, 1e-3, 3e-3))):
        module = ImageClassifier("timm/test_resnet")
        module.adapt_to(data)
        module.begin_stage("target", method)
        published = torch.equal(module.network.layer1[0].conv1.weight, hub[0].layer1[0].conv1.weight)
        assert (published, module.learning_rates) == (method == "finetune", rates)
    assert next(iter(data.val_dataloader()))[0].shape[1:] == hub[0].pretrained_cfg["input_size"]


def test_published_weights_take_the_black_and_white_of_the_data_that_they_are_adapted_to(tmp_path, hub):
    images, labels = stripes((10, 10))
    np.savez(tmp_path / "scans.npz", images=images.astype("u2") * 16, labels=labels)
    module = ImageClassifier("timm/test_resnet")
    module.adapt_to(ArrayDataModule(tmp_path / "scans.npz"))
    assert list(module.pixel_ranges.values()) == [(0, 4095)]


def test_a_checkpoint_is_rebuilt_without_a_download(tmp_path, hub):
    module, trainer = ImageClassifier("timm/test_resnet", image_size=32, classes=2), quiet_trainer()
    trainer.fit(module, array_data(tmp_path))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded, images = ImageClassifier.load_from_checkpoint(tmp_path / "model.ckpt"), torch.rand(2, 3, 32, 32)
    assert torch.equal(loaded.eval()(images), module.eval()(images))
    fresh = ImageClassifier("timm/test_resnet")
    quiet_trainer().test(fresh, array_data(tmp_path), tmp_path / "model.ckpt", verbose=False)
    assert (len(hub[1]), fresh.preprocessing.size) == (1, 32)


def test_another_modules_checkpoint_keeps_the_class_names_saved_beside_it(tmp_path):
    tensors = timm.create_model("test_resnet", num_classes=2).state_dict()
    saved = {"pytorch-lightning_version": "2.0.0", "state_dict": tensors, "classes": ["ant", "bee"]}
    torch.save(saved, tmp_path / "other.ckpt")
    module = ImageClassifier("timm/test_resnet")
    Weights.read(tmp_path / "other.ckpt").load_into(module)
    assert module.classes == ["ant", "bee"] and torch.equal(module.network.fc.weight, tensors["fc.weight"])


def test_an_oblong_bordered_config_trains_and_older_weights_keep_their_squares(tmp_path, monkeypatch):
    config = timm.models.PretrainedCfg(input_size=(3, 48, 32), crop_mode="border", crop_pct=1.0)
    monkeypatch.setattr(TimmBackbone, "_config", lambda self: config)
    module, data = ImageClassifier("timm/test_resnet", pretrained=False), array_data(tmp_path)
    quiet_trainer(max_epochs=2).fit(module, data)
    assert next(iter(data.val_dataloader()))[0].shape[1:] == (3, 48, 32)

    later, saved = ImageClassifier("timm/test_resnet"), {"state_dict": {}}
    module.on_save_checkpoint(saved)
    later.on_load_checkpoint(saved)
    assert later.preprocessing == module.preprocessing
    del saved["image_network"]["preprocessing"]
    later.on_load_checkpoint(saved)
    assert (later.preprocessing.shape, later.preprocessing.pad) == ((32, 32), False)


def test_matches_with_imagenet_are_said_and_an_airplane_is_no_tool(hub, caplog):
    caplog.set_level("INFO")
    module = ImageClassifier("timm/test_resnet", classes=["airplane", "Goldfish"])
    assert "matched Goldfish = goldfish; no match for airplane" in caplog.text
    assert not torch.equal(module.network.fc.weight[0], hub[0].fc.weight[726])


def test_an_unreachable_hub_names_the_remedy(monkeypatch):
    def refuse(self):
        raise ConnectionError("no route")

    monkeypatch.setattr(TimmBackbone, "_download", refuse)
    with pytest.raises(InputError, match=r"no route.*source_weights"):
        ImageClassifier("timm/test_resnet", classes=2)


def test_the_published_resnet18_gives_timms_own_logits():
    try:
        module = ImageClassifier("timm/resnet18.a1_in1k", image_size=64, classes=["Tabby", "goldfish"]).eval()
    except InputError as error:
        if "cannot get the weights" not in str(error):
            raise
        pytest.skip("the model hub is unreachable")
    theirs, images = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.rand(1, 3, 64, 64)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(module(images), theirs((images - mean) / std)[:, [281, 1]])


@pytest.mark.parametrize("carrier", ["checkpoint", "export"])
def test_weights_are_never_tested_on_pictures_that_they_learnt_from(tmp_path, carrier):
    module, trainer, first = (
        ImageClassifier(image_size=8),
        quiet_trainer(),
        array_data(tmp_path, train_size=30),
    )
    trainer.fit(module, first)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    later = ImageClassifier()
    if carrier == "export":
        later.import_weights(*module.export_weights())
    else:
        later = ImageClassifier.load_from_checkpoint(tmp_path / "model.ckpt")
    seed_everything(1)
    second = array_data(tmp_path, train_size=30)
    held_out = set(second.indices.full_test)
    later.adapt_to(second)
    assert set(second.indices.full_test) == held_out & set(first.indices.full_test) != held_out
