"""On every ordinary loss, a readout lowers the test loss about as far as Adam does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import Readout, add_taps
from tests.toys import problem_for, run

RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(2400, 16, generator=RANDOM)
SIGNAL = INPUTS[:, :14] + 0.3 * torch.randn(2400, 14, generator=RANDOM)
CLASSES, LABELS = SIGNAL[:, :4].argmax(1), (SIGNAL > 0.4).float()
IGNORED = CLASSES.where(torch.rand(2400, generator=RANDOM) < 0.7, -100)
SOFT = (2 * SIGNAL[:, :4]).softmax(1)
OUTLIERS = SIGNAL[:, :2] + 30 * (torch.rand(2400, 2, generator=RANDOM) < 0.05)
UNEVEN = SIGNAL[:, :1] + (1 + 0.4 * INPUTS[:, 1:2]).abs() * torch.randn(2400, 1, generator=RANDOM)
COUNTS = torch.poisson(2 * (0.7 * INPUTS[:, :2]).exp(), generator=RANDOM)
WEIGHTS, QUANTILES = torch.tensor([1.0, 2, 5, 0.5]), torch.tensor([0.1, 0.5, 0.9])


def focal(outputs, labels):
    losses = F.cross_entropy(outputs, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def binary_focal(outputs, labels):
    losses = F.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def pinball(outputs, values):
    return torch.maximum(QUANTILES * (values - outputs), (QUANTILES - 1) * (values - outputs))


def library(function, **options):
    return lambda outputs, wanted, reduction: function(outputs, wanted, reduction=reduction, **options)


def own(function):
    def reduced(outputs, wanted, reduction):
        losses = function(outputs, wanted)
        return losses if reduction == "none" else getattr(losses, reduction)()

    return reduced


LOSSES = {
    "cross-entropy": (4, CLASSES, library(F.cross_entropy)),
    "weights": (4, CLASSES, library(F.cross_entropy, weight=WEIGHTS)),
    "smoothing": (4, CLASSES, library(F.cross_entropy, label_smoothing=0.2)),
    "soft": (4, SOFT, library(F.cross_entropy)),
    "ignored": (4, IGNORED, library(F.cross_entropy)),
    "one label": (1, LABELS[:, :1], library(F.binary_cross_entropy_with_logits)),
    "five labels": (
        5,
        LABELS[:, :5],
        library(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(3)),
    ),
    "fourteen labels": (14, LABELS, library(F.binary_cross_entropy_with_logits)),
    "focal": (4, CLASSES, own(focal)),
    "binary focal": (3, LABELS[:, :3], own(binary_focal)),
    "hinge": (4, CLASSES, library(F.multi_margin_loss)),
    "binary hinge": (1, LABELS[:, :1], own(lambda out, y: (1 - (2 * y - 1) * out).relu())),
    "KL": (4, SOFT, own(lambda out, y: F.kl_div((out / 2).log_softmax(1), y, reduction="none"))),
    "squared": (2, SIGNAL[:, :2] * torch.tensor([0.1, 30]) + 5, library(F.mse_loss)),
    "absolute": (2, OUTLIERS, library(F.l1_loss)),
    "Huber": (2, OUTLIERS, library(F.huber_loss)),
    "quantile": (3, UNEVEN, own(pinball)),
    "Poisson": (2, COUNTS, library(F.poisson_nll_loss)),
    "Gaussian": (2, UNEVEN, own(lambda out, y: (out[:, :1] - y) ** 2 / out[:, 1:].exp() + out[:, 1:])),
    "class and number": (
        5,
        torch.stack([CLASSES, SIGNAL[:, 5]], 1),
        own(
            lambda out, y: (
                F.cross_entropy(out[:, :4], y[:, 0].long(), reduction="none") + (out[:, 4] - y[:, 1]) ** 2
            )
        ),
    ),
}


def network(outputs, hidden=1):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 64), nn.ReLU()]
    for _ in range(hidden):
        layers += [nn.Linear(64, 64), nn.ReLU()]
        nn.init.eye_(layers[-2].weight)
    return nn.Sequential(*layers, nn.Linear(64, outputs))


@torch.no_grad()
def new_loss(model, name):
    _, wanted, loss = LOSSES[name]
    return float(loss(model(INPUTS[400:]), wanted[400:], "mean"))


def adam_s_fall(name, hidden=1):
    """Adam trains every layer, and the test data even picks its best epoch."""
    outputs, wanted, loss = LOSSES[name]
    model = network(outputs, hidden)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), [new_loss(model, name)]
    for _ in range(25):
        for rows in torch.randperm(400).split(50):
            optimizer.zero_grad()
            loss(model(INPUTS[rows]), wanted[rows], "mean").backward()
            optimizer.step()
        losses.append(new_loss(model, name))
    return losses[0] - min(losses)


def readout_s_fall(name, reduction, model):
    _, wanted, loss = LOSSES[name]

    def fitness(outputs, wanted):
        values = loss(outputs, wanted, reduction)
        return values.reshape(len(outputs), -1).mean(1) if reduction == "none" else values

    before = new_loss(model, name)
    run(
        Readout(),
        problem_for(model, DataLoader(TensorDataset(INPUTS[:400], wanted[:400]), 100), loss=fitness),
        1,
    )
    return before - new_loss(model, name)


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_a_sum_and_values_per_sample_all_fall_as_far_as_under_adam(name):
    bar = 0.9 * adam_s_fall(name)
    for reduction in ("mean", "sum", "none"):
        assert readout_s_fall(name, reduction, add_taps(network(LOSSES[name][0]))) > bar, reduction


@pytest.mark.parametrize("name", ["five labels", "Poisson"])
def test_a_head_without_taps_falls_as_far_too(name):
    assert readout_s_fall(name, "mean", network(LOSSES[name][0], hidden=9)) > 0.9 * adam_s_fall(
        name, hidden=9
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y, _: -torch.distributions.Poisson(out.exp()).log_prob(y).mean(),
        lambda out, y, _: (out.exp() - y * out)[y >= 0].mean(),
    ],
    ids=["refuses some outputs", "hides its samples"],
)
def test_a_loss_that_cannot_be_traced_or_split_falls_as_far_too(loss, monkeypatch):
    monkeypatch.setitem(LOSSES, "own", (1, COUNTS[:, :1], loss))
    assert readout_s_fall("own", "mean", add_taps(network(1))) > 0.9 * adam_s_fall("own")
