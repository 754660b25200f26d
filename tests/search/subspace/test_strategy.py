import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning.search import Subspace
from pstl_lightning.search.layers import find_layers
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.acceptance import AcceptanceTest
from pstl_lightning.search.subspace.layer_groups import MirroredNoise
from pstl_lightning.search.subspace.layer_selection import LastLayers
from pstl_lightning.search.subspace.output_noise import OutputNoise
from pstl_lightning.search.subspace.parameterization import Span, weights_at
from pstl_lightning.search.subspace.starts import Proposal, Start
from tests.search.greedy.test_scorer import Custom, build
from tests.toys import blobs, cnn, differing, loader, mean_loss, problem_for, run, weights_of


def errors(outputs, labels):
    return (outputs.argmax(1) != labels).float()


def contrastive(outputs, labels):
    return F.cross_entropy(outputs @ outputs.T, torch.arange(len(labels), device=labels.device))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("loss", "credit"),
    [
        (F.cross_entropy, "per sample"),
        (lambda out, y: F.mse_loss(out, F.one_hot(y, 3).float()), "per sample"),
        (lambda out, y: -out.log_softmax(1).gather(1, y[:, None]).mean(), "per sample"),
        (errors, "per sample"),
        (lambda out, y: errors(out, y).mean(), "per sample"),
        (lambda out, y: torch.tensor(np.argmax(out.numpy(), 1) != y.numpy()), "per sample"),
        (lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 2, 5])), "per sample"),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum"), "per sample"),
        (lambda out, y: 2 * F.cross_entropy(out, y) + out.square().sum() / 100, "per sample"),
        (lambda out, y: F.cross_entropy(out, y) * out.std(), "per candidate"),
        (lambda out, y: F.cross_entropy(out, y).item() ** 2, "per candidate"),
        (contrastive, "per candidate"),
    ],
)
def test_credit_goes_to_samples_only_where_it_can_be_trusted(loss, credit, caplog):
    problem = problem_for(mlp(), loss=loss)
    with problem.scoring():
        before = problem.mean_fitness(problem.train)
    with caplog.at_level(logging.INFO, "pstl_lightning"):
        search, outcomes = run(Subspace(), problem, 8)
    assert search.findings().credit == credit
    assert ("Each candidate gets one number" in caplog.text) == (credit == "per candidate")
    assert outcomes[-1].fitness < 0.9 * before


@pytest.mark.parametrize("names", [["8.weight", "10.weight"], ["4.weight", "8.weight"]])
@pytest.mark.parametrize("incremental", [True, False])
def test_noise_measures_the_slope_that_autograd_computes(names, incremental):
    network, data = cnn().eval(), loader(12, batch_size=6)
    problem = problem_for(network, data, incremental=incremental)
    with problem.scoring():
        layers = [layer for layer in find_layers(problem, problem.train.first) if layer.weight in names]
        noise = OutputNoise(problem, SampleFitness(problem), layers, 12, 16)
        spans = [Span.of(problem, *pair, 8) for pair in zip(layers, noise.inputs(), strict=True)]
        for span in spans:
            span.unit = 0.02
        noise.prepare(spans)
        zeros = [torch.zeros(span.shape) for span in spans]
        draws = [noise.slopes(next(noise.groups(0)), zeros, step) for step in range(20)]
    weights = weights_at(spans, [zero.requires_grad_() for zero in zeros])
    images, labels = data.dataset.tensors
    F.cross_entropy(torch.func.functional_call(network, weights, images), labels).backward()
    for position, zero in enumerate(zeros):
        measured = sum(draw[position] for draw in draws)
        assert (measured / len(draws) - zero.grad).norm() < 0.6 * zero.grad.norm()


@pytest.mark.parametrize(
    "name", ["cnn", "residual", "masked", "lstm", "transformer", "tied", "grouped", "via numpy"]
)
def test_it_learns_on_any_network(name, device):
    network, held = build(name).to(device), loader(60, seed=1, noise=0.3)
    before = mean_loss(network, held)
    run(Subspace(), problem_for(network, loader(noise=0.3), held, device=device), 4)
    assert mean_loss(network, held) < 0.9 * before


def test_it_reaches_convolutions_and_lstm_weights():
    convolutional = nn.Sequential(
        nn.Conv2d(1, 6, 3, padding="same"),
        nn.ReLU(),
        nn.Conv2d(6, 3, 8),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    signal = Custom(lambda self, x: self.c(x[:, 0]).mean(2), c=nn.Conv1d(8, 3, 3, stride=2))
    for network, names in [
        (convolutional, {"0.weight", "2.weight"}),
        (signal, {"c.weight"}),
        (build("lstm"), {"lstm.weight_hh_l1"}),
    ]:
        before, loss = weights_of(network), mean_loss(network, loader())
        run(Subspace(), problem_for(network), 3)
        assert names <= differing(before, weights_of(network))
        assert mean_loss(network, loader()) < 0.97 * loss


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_regression_needs_no_change_of_defaults_for_other_units(scale):
    torch.manual_seed(0)
    inputs, network = torch.randn(200, 6), nn.Linear(6, 2)
    data = DataLoader(TensorDataset(inputs, scale * inputs @ torch.randn(6, 2)), 50)
    network.weight.data *= scale
    network.bias.data *= scale
    before = mean_loss(network, data, F.mse_loss)
    run(Subspace(), problem_for(network, data, loss=F.mse_loss), 15)
    assert mean_loss(network, data, F.mse_loss) < 0.1 * before


def test_weights_that_validate_worse_are_never_kept():
    network, (images, labels) = mlp(), blobs()
    run(Subspace(), problem_for(network), 4)
    before, misleading = weights_of(network), DataLoader(TensorDataset(images, (labels + 1) % 3), 16)
    search, outcomes = run(Subspace(), problem_for(network, misleading, loader(30, seed=1)), 4)
    assert not differing(before, weights_of(network))
    assert outcomes[-1].val_fitness == pytest.approx(mean_loss(network, loader(30, seed=1)), rel=1e-4)
    assert "kept" in search.findings().notes[-1]


@pytest.mark.parametrize("options", [{"incremental": False}, {"cache_bytes": 0}, {"cache_bytes": 60_000}])
def test_caches_change_the_result_by_rounding_alone(options):
    ends = []
    for chosen in ({}, options):
        ends.append(cnn())
        problem = problem_for(ends[-1], loader(300, batch_size=100), loader(30, seed=1), **chosen)
        run(Subspace(steps=3), problem, 2)
    assert differing(weights_of(ends[0]), weights_of(cnn()))
    torch.testing.assert_close(weights_of(ends[1]), weights_of(ends[0]), atol=2e-3, rtol=0)


def test_filters_are_rebuilt_only_when_held_out_samples_favour_it():
    data, held = loader(120, noise=2), loader(60, seed=1, noise=2)
    blind = cnn()
    blind[0].weight.data.zero_()
    search, _ = run(Subspace(), problem_for(blind, data, held), 4)
    assert search.findings().rebuilt == ["0.weight", "4.weight", "8.weight", "10.weight"]
    assert "owes nothing to the source" in search.findings().notes[-1]
    assert mean_loss(blind, held, errors) < 0.5

    trained, (images, labels) = cnn(), blobs(600, seed=2, noise=2)
    optimizer = torch.optim.Adam(trained.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(trained(images), labels).backward()
        optimizer.step()
    before = weights_of(trained)
    search, _ = run(Subspace(), problem_for(trained, data), 2)
    assert not search.findings().rebuilt
    assert differing(before, weights_of(trained)) == {"8.weight", "8.bias", "10.weight", "10.bias"}


def test_a_fitness_that_is_never_finite_leaves_the_weights_alone():
    network = cnn()
    run(Subspace(), problem_for(network, loss=lambda out, y: (out[:, 0] * torch.nan).mean()), 2)
    assert not differing(weights_of(cnn()), weights_of(network))


def test_each_part_can_be_swapped():
    class Ones(Start):
        def propose(self, problem, selection):
            return Proposal({"1.bias": torch.ones(16)}, "From ones.")

    class Refusing(AcceptanceTest):
        def choose(self, *_):
            return None

    class Mine(Subspace):
        def starts(self):
            return [Ones()]

        def selector(self):
            return LastLayers(1)

        def estimator(self):
            return MirroredNoise(population=4, steps=3, directions=8, rate=0.05, pull=0, samples=60)

    network = mlp()
    search, outcomes = run(Mine(), problem_for(network), 6)
    assert network[1].bias.eq(1).all() and search.findings().notes == ["From ones."]
    assert differing(weights_of(mlp()), weights_of(network)) == {"1.bias", "3.weight", "3.bias"}
    assert outcomes[0].candidates == 12

    Mine.acceptance, network = Refusing, mlp()
    run(Mine(), problem_for(network), 6)
    assert not differing(weights_of(mlp()), weights_of(network))
