import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from pstl_lightning.errors import InputError
from pstl_lightning.networks.backbones.images import find_backbone
from pstl_lightning.networks.cifarnet import CifarNet
from pstl_lightning.networks.heads import output_tensors, select_outputs
from pstl_lightning.networks.stochasticnet import StochasticNet
from tests.image_samples import scenes, stripes


def test_cifarnet_equals_the_textbook_layer_order():
    net, images = CifarNet(), torch.rand(2, 3, 32, 32)
    blocks = [layer for conv in (net.conv1, net.conv2) for layer in (conv, nn.ReLU(), nn.MaxPool2d(2))]
    textbook = nn.Sequential(*blocks, nn.Flatten(), net.hidden, nn.ReLU(), net.head)
    torch.testing.assert_close(net(images), textbook(images))


def test_stochasticnet_has_three_quarters_of_its_connections_and_most_at_the_centre():
    torch.manual_seed(0)
    net = StochasticNet()
    assert net.connectivity() == pytest.approx(0.75, abs=0.005)
    for layer, field in ((net.conv1, 5), (net.conv2, 5), (net.conv3, 5), (net.hidden, 4)):
        assert torch.equal(layer.weight != 0, layer.weight_mask.bool())
        assert layer.weight_mask.mean() == pytest.approx(0.75, abs=0.005)
        share = layer.weight_mask.view(-1, field, field).mean(0)
        assert share[2, 2] > share[0, 2] > share[0, 0]


def test_an_absent_connection_carries_nothing_whatever_its_weight():
    net, images = StochasticNet(), torch.rand(2, 3, 32, 32)
    before = net(images)
    with torch.no_grad():
        for layer in (net.conv1, net.conv2, net.conv3, net.hidden):
            layer.weight += 1 - layer.weight_mask
    assert torch.equal(net(images), before)


def test_preprocessing_is_the_librarys_own():
    picture = Image.fromarray(stripes((1,), size=40)[0][0]).resize((333, 250))
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict())
    for name, theirs in (
        ("timm/resnet18.a1_in1k", timm.data.create_transform(**config)),
        ("torchvision/resnet18", models.ResNet18_Weights.DEFAULT.transforms()),
    ):
        ours = find_backbone(name).preprocessing
        mean, std = torch.tensor([ours.mean, ours.std])[..., None, None]
        torch.testing.assert_close((to_tensor(ours.fit(picture)) - mean) / std, theirs(picture))


def one_of_each_geometry():
    configs = {name: timm.get_pretrained_cfg(name) for name in timm.list_pretrained()}
    kinds = {
        (it.input_size[1] == it.input_size[2], it.crop_mode, it.interpolation, np.sign(it.crop_pct - 1)): name
        for name, it in configs.items()
    }
    return list(kinds.values())


@pytest.mark.parametrize("name", one_of_each_geometry())
def test_every_kind_of_timm_config_gets_timms_own_preprocessing(name):
    theirs = timm.data.create_transform(
        **timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    )
    ours = find_backbone(f"timm/{name}").preprocessing
    mean, std = torch.tensor([ours.mean, ours.std])[..., None, None]
    for picture in (scenes(1)[0].resize((333, 250)), scenes(1)[0].resize((41, 90)).convert("L")):
        expected = theirs(picture.convert("RGB"))
        torch.testing.assert_close((to_tensor(ours.fit(picture)) - mean) / std, expected)
        torch.testing.assert_close(
            ours.fit(pil_to_tensor(picture)).expand(3, -1, -1) / 255, expected * std + mean, atol=0.02, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "size"),
    [("squeezenet1_1", 64), ("timm/test_vit", 32), ("timm/test_convnext", 32), ("stochasticnet", 8)],
)
def test_kept_outputs_keep_their_logits_in_any_kind_of_head(name, size):
    backbone = find_backbone(name, size)
    network, images = backbone.checked_build(4).eval(), torch.rand(2, 3, size, size)
    before = network(images)
    select_outputs(network, output_tensors(backbone), [3, None, 0], seed=0)
    assert network(images).shape == (2, 3)
    torch.testing.assert_close(network(images)[:, [0, 2]], before[:, [3, 0]])


@pytest.mark.parametrize("name", ["resnet19", "timm/resnet18.nope", "torchvision/fasterrcnn", "some/model"])
def test_unknown_backbones_are_named(name):
    with pytest.raises(InputError, match=f"no network '{name}'"):
        find_backbone(name)


def test_a_size_that_the_network_cannot_read_is_named():
    with pytest.raises(InputError, match=r"image_size: .* cannot read 8 pixels"):
        find_backbone("squeezenet1_1", 8).checked_build(2)


@pytest.mark.parametrize("name", ["timm/test_vit", "timm/test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_a_network_that_drew_no_weights_computes_the_same_once_loaded(name):
    backbone, images = find_backbone(name, 32), torch.rand(2, 3, 32, 32)
    drawn, undrawn = backbone.checked_build(3).eval(), backbone.checked_build(3, drawn=False).eval()
    assert not any(tensor.any() for tensor in undrawn.parameters() if tensor.ndim == 4)
    undrawn.load_state_dict(drawn.state_dict())
    assert undrawn(images).equal(drawn(images))
