"""Gradients pass through the taps, with gradient checkpointing as without."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from pstl_lightning import add_taps
from tests.tapped_networks import mlp, move_taps, padded, texts, transformer

pytestmark = pytest.mark.filterwarnings("ignore")
either_way = pytest.mark.parametrize("reentrant", [False, True])


def gradients(network, *calls):
    """Make every call before one backward pass."""
    torch.manual_seed(0)
    network.train().zero_grad()
    outputs = [call() for call in calls]
    sum(getattr(it, "logits", it).square().sum() for it in outputs).backward()
    return torch.cat([it.grad.flatten() for it in network.parameters() if it.grad is not None])


def assert_same(found, expected):
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_gradients_leave_the_taps_alone_and_agree_with_finite_differences():
    network = add_taps(nn.Sequential(nn.Conv1d(5, 6, 2), nn.Conv1d(6, 2, 2), nn.Flatten(), nn.Linear(6, 3)))
    signals, direction = torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    move_taps(network, signals)
    network(signals.requires_grad_()).sum().backward()
    slope = (network(signals + 0.01 * direction) - network(signals - 0.01 * direction)).sum() / 0.02
    torch.testing.assert_close((signals.grad * direction).sum(), slope, atol=1e-2, rtol=1e-2)
    assert network.tap_weight.grad is None


@either_way
@pytest.mark.parametrize(("kind", "per_position"), [("bert", False), ("bert", True), ("gpt2", False)])
def test_checkpointing_in_transformers_changes_no_gradient(kind, per_position, reentrant):
    auto = getattr(transformers, f"AutoModelFor{'Token' if per_position else 'Sequence'}Classification")
    network = add_taps(transformer(kind, auto, use_cache=False))
    first, second = padded(texts(3, 7, 5)), padded(texts(7, 2, 4))
    move_taps(network, per_position=per_position, **first)
    calls = lambda: network(**first), lambda: network(**second)
    expected = gradients(network, *calls)
    network.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        assert_same(gradients(network, *calls), expected)


@either_way
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_checkpointing_in_timm_changes_no_gradient(name, reentrant, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", reentrant)
    network = add_taps(timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {})))
    images = torch.randn(4, 3, 32, 32)
    move_taps(network, images)
    expected = gradients(network, lambda: network(images))
    network.set_grad_checkpointing()
    assert_same(gradients(network, lambda: network(images)), expected)


@either_way
def test_a_checkpoint_may_hold_a_layer_that_runs_twice_or_the_whole_network(reentrant):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.body, self.head = nn.Linear(5, 5), mlp(5), nn.Linear(5, 3)
            self.run = lambda layer, rows: layer(rows)

        def forward(self, rows):
            return self.head(self.run(self.body, self.run(self.body, self.first(rows))))

    def checkpointed(layer, rows):
        return checkpoint(layer, rows, use_reentrant=reentrant)

    network, rows = add_taps(Twice()), torch.randn(4, 5, requires_grad=True)
    move_taps(network, rows)
    expected = gradients(network, lambda: network(rows))
    assert_same(gradients(network, lambda: checkpointed(network, rows)), expected)
    network.run = checkpointed
    assert_same(gradients(network, lambda: network(rows)), expected)
