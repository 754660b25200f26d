"""Taps on each family of network: they change nothing at first, and never look at a batch or its padding."""

import copy
import pickle

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

from pstl_lightning import InputError, add_taps
from pstl_lightning.networks.taps import taps_of

pytestmark = pytest.mark.filterwarnings("ignore")
TINY = {"vocab_size": 30, "num_labels": 3, "pad_token_id": 0}


class Encoder(nn.Module):
    """torch's own encoder, with its fused and nested fast paths."""

    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.embedding = batch_first, nn.Embedding(30, 16, padding_idx=0)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), 2
        )
        self.head = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        flip = (lambda tokens: tokens) if self.batch_first else (lambda tokens: tokens.transpose(0, 1))
        tokens = self.encoder(flip(self.embedding(input_ids)), src_key_padding_mask=attention_mask == 0)
        return self.head(flip(tokens)[:, 0])


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **TINY))


TEXT = {
    "bert": bert,
    "gpt2": lambda: transformers.GPT2ForSequenceClassification(
        transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **TINY)
    ),
    "batch first": lambda: Encoder(True),
    "sequence first": lambda: Encoder(False),
}
IMAGE = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 3),
    "torchvision vit": lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
    "vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=32),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "swin": lambda: timm.models.SwinTransformer(32, 2, 3, 3, "avg", 8, (2, 2), (2, 2), window_size=4),
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 8), nn.ReLU(), nn.Linear(8, 3)),
}


def tokens(lengths, width):
    ids = torch.randint(1, 30, (len(lengths), 12), generator=torch.Generator().manual_seed(0))[:, :width]
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def inputs_for(name):
    return ((), tokens([3, 7, 5, 4], 7)) if name in TEXT else ((torch.randn(4, 3, 32, 32),), {})


@torch.no_grad()
def logits(network, *args, **kwargs):
    outputs = network.eval()(*args, **kwargs)
    return getattr(outputs, "logits", outputs)


def move_taps(network, *args, **kwargs):
    """Give weights to every tap that sees something, and return how many do."""
    taps = taps_of(network)
    with taps.reading() as reading:
        logits(network, *args, **kwargs)
    taps.make_room(reading.features, False)
    for site, found in reading.features.items():
        taps.weight_at(network.tap_weight.data, site)[:, : found.shape[1]].normal_(std=0.1)
    return len(reading.features)


@pytest.mark.parametrize("name", [*TEXT, *IMAGE])
def test_taps_change_nothing_until_they_move_and_then_load_and_copy(name):
    make, (args, kwargs) = (TEXT | IMAGE)[name], inputs_for(name)
    network = make()
    plain, keys = logits(network, *args, **kwargs), set(network.state_dict())
    assert add_taps(network) is network
    torch.testing.assert_close(logits(network, *args, **kwargs), plain)
    assert set(network.state_dict()) - keys == {"tap_weight", "tap_bias", "tap_gain"}

    assert move_taps(network, *args, **kwargs) >= (2 if name == "mlp" else 7)
    moved = logits(network, *args, **kwargs)
    assert not moved.allclose(plain, atol=1e-2)
    second = add_taps(make())
    second.load_state_dict(network.state_dict(), strict=True)
    for twin in (second, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        torch.testing.assert_close(logits(twin, *args, **kwargs), moved)

    network.load_state_dict({key: value for key, value in network.state_dict().items() if key in keys})
    torch.testing.assert_close(logits(network, *args, **kwargs), plain)


@pytest.mark.parametrize("name", IMAGE)
def test_an_image_s_prediction_does_not_depend_on_its_batch(name):
    network, images = add_taps(IMAGE[name]()), torch.randn(4, 3, 32, 32)
    move_taps(network, images)
    alone = torch.cat([logits(network, image[None]) for image in images])
    torch.testing.assert_close(alone, logits(network, images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", TEXT)
def test_a_text_s_prediction_does_not_depend_on_its_padding(name):
    network, batch = add_taps(TEXT[name]()), tokens([3, 4, 2, 4], 4)  # As many tokens as texts.
    move_taps(network, **batch)
    together = logits(network, **batch)
    torch.testing.assert_close(logits(network, **tokens([3, 4, 2, 4], 11)), together, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(network, **tokens([3], 3)), together[:1], atol=1e-4, rtol=1e-4)


def test_positions_are_not_pooled_under_a_mask_of_unknown_meaning():
    class Signals(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(5, 8), nn.Linear(8, 3)

        def forward(self, steps, mask):
            return self.head((self.body(steps) * mask[..., None]).sum(1))

    network, steps, mask = add_taps(Signals()), torch.randn(4, 9, 5), (torch.arange(9) < 6).expand(4, -1)
    move_taps(network, steps, mask)
    torch.testing.assert_close(logits(network, steps[:, :6], mask[:, :6]), logits(network, steps, mask))


def test_a_tap_adds_a_linear_function_of_each_channel_s_mean_and_deviation():
    network = nn.Sequential(nn.Conv2d(6, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    maps = torch.randn(5, 6, 4, 4)
    plain = logits(network, maps)
    weights = add_taps(network).tap_weight.data[:, :12].normal_()
    pooled = torch.cat([maps.mean((2, 3)), maps.std((2, 3), correction=0)], 1)
    torch.testing.assert_close(logits(network, maps), plain + pooled @ weights.T, atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="tap on 0 saw nothing"):
        network[2](torch.randn(5, 8))


def test_gradients_leave_the_taps_alone():
    network = add_taps(IMAGE["mlp"]())
    network(torch.randn(2, 3072)).sum().backward()
    assert network.tap_weight.grad is None and network[1].weight.grad.any()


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
