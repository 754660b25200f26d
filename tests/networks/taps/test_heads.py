"""Which layer the taps add to, and what happens when it is replaced."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from pstl_lightning import InputError, add_taps
from pstl_lightning.networks.taps import taps_of
from tests.tapped_networks import logits, mlp, move_taps, transformer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("make", "head", "cause"),
    [
        (lambda: nn.Conv2d(3, 3, 1), None, "no linear layer"),
        (lambda: nn.Sequential(nn.Linear(2, 2)), "fc", "no linear layer 'fc'. Its last are 0"),
        (lambda: nn.Sequential(nn.LazyLinear(2)), None, "lazy layers"),
        (lambda: torch.jit.script(nn.Sequential(nn.Linear(2, 2))), None, "TorchScript"),
    ],
)
def test_a_network_that_cannot_be_tapped_is_told_why(make, head, cause):
    with pytest.raises(InputError, match=cause):
        add_taps(make(), head)


def test_a_head_that_is_declared_before_its_encoder_is_found():
    network = add_taps(nn.Sequential(transformer("xlm-roberta")))
    assert taps_of(network).head_name == "0.classifier.out_proj"


@pytest.mark.parametrize("then", [add_taps, taps_of, lambda network: None])
@pytest.mark.parametrize("classes", [3, 10])
def test_a_new_head_gets_taps_that_start_from_zero(then, classes):
    network, images = add_taps(timm.create_model("test_resnet", num_classes=10)), torch.randn(4, 3, 32, 32)
    sites, parameter = move_taps(network, images).features.keys(), network.tap_weight
    bare = timm.create_model("test_resnet", num_classes=classes)

    network.reset_classifier(classes)
    then(network)

    outputs = logits(network, images)
    bare.load_state_dict(network.state_dict(), strict=False)
    assert_close(outputs, logits(bare, images))
    assert move_taps(network, images).features.keys() == sites and network.tap_weight is parameter
    assert not logits(network, images).allclose(outputs, atol=1e-2)


def test_a_new_head_of_several_layers_is_tapped_and_saved():
    def build():
        network = add_taps(mlp())
        network[4] = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 2))
        return network

    network, twin, rows = build(), build(), torch.randn(4, 5)
    assert len(move_taps(network, rows).features) == 4 and taps_of(network).head_name == "4.2"
    twin.load_state_dict(network.state_dict())
    assert_close(logits(twin, rows), logits(network, rows))


def test_a_head_that_is_wrapped_or_taken_off_for_a_while_keeps_its_taps():
    network, rows = add_taps(mlp()), torch.randn(4, 5)
    move_taps(network, rows)
    expected, head = logits(network, rows), network[4]
    network[4] = nn.Identity()
    assert logits(network, rows).shape == (4, 8)
    with pytest.raises(InputError, match="head '4' of Sequential was replaced after add_taps"):
        _ = taps_of(network).head
    network[4] = nn.Sequential(nn.Dropout(), head)
    assert_close(logits(network, rows), expected)


def test_quantising_a_searched_network_keeps_its_taps():
    network, rows = add_taps(mlp()), torch.randn(4, 5)
    move_taps(network, rows)
    quantised = torch.ao.quantization.quantize_dynamic(network, {nn.Linear})
    assert_close(logits(quantised, rows), logits(network, rows), atol=0.05, rtol=0)


def test_a_second_call_can_name_another_head():
    network = add_taps(add_taps(mlp()), head="2")
    assert taps_of(network).head is network[2] and len(network.tap_bias) == 8
