"""Scoring from cached activations gives what whole forward passes give, on any network."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock

from pstl_lightning.search import Greedy, Problem
from pstl_lightning.search.greedy.activation_cache import never_negative
from pstl_lightning.search.greedy.mutation import Mutation
from pstl_lightning.search.greedy.ordering import hardest_first
from pstl_lightning.search.greedy.scorer import Scorer
from pstl_lightning.search.layers import find_layers
from pstl_lightning.search.parameters import layer_names
from pstl_lightning.search.replay.recorder import record
from tests.toys import cnn, differing, loader, problem_for, run, weights_of


class Custom(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, images):
        return self.run(self, images)


def dense(forward):
    layers = {"a": nn.Linear(64, 12), "b": nn.Linear(12, 12), "c": nn.Linear(12, 3)}
    return Custom(lambda self, images: forward(self, self.a(images.flatten(1))), **layers)


def residual():
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        BasicBlock(4, 4),
        BasicBlock(4, 4),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    network(torch.randn(8, 1, 8, 8))  # running statistics other than 0 and 1
    return network


def tied():
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 9), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9), nn.Linear(9, 3)
    )
    network[4].weight = network[2].weight
    return network


def in_place(self, hidden):
    hidden += self.b(hidden).sigmoid_()
    total = torch.zeros(hidden.shape, device=hidden.device)
    total[:, :6] = hidden[:, 6:]
    return self.c(total.mul_(2) + hidden)


def reused_scratch(self, hidden):
    scratch = torch.ones(12, device=hidden.device)
    hidden = hidden * scratch
    scratch.mul_(3)
    return self.c(self.b(hidden) * scratch)


def through_view(self, hidden):
    hidden[:, :6].relu_()
    return self.c(hidden)


def branching(self, hidden):
    return self.c(self.b(hidden) if hidden.mean() > 0.02 else hidden)


def branching_on_item(self, hidden):
    return self.c(self.b(hidden) if hidden.mean().item() > 0.02 else hidden)


def scaled_by_item(self, hidden):
    return self.c(hidden / (1 + hidden.abs().max().item()))


def selecting(self, hidden):
    return self.c(hidden / len(hidden[hidden > -9]) * 100)


def via_numpy(self, hidden):
    return self.c(hidden + torch.from_numpy(np.tanh(hidden.cpu().numpy())).to(hidden))


def masked():
    layer = nn.Linear(64, 12)
    layer.register_buffer("weight_mask", (torch.rand(12, 64) < 0.7).float())
    return Custom(
        lambda self, x: self.c(
            F.linear(x.flatten(1), self.a.weight * self.a.weight_mask, self.a.bias).relu()
        ),
        a=layer,
        c=nn.Linear(12, 3),
    )


def masked_elsewhere():
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, 3))
    network[1].register_buffer("weight_mask", (torch.rand(12, 64) < 0.7).float())
    return network


def channels_last(self, images):
    images = images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
    return self.c(self.b(self.a(images).relu()).permute(0, 2, 3, 1).view(len(images), -1))


REUSED = {
    "masked elsewhere": masked_elsewhere,
    "channels last": lambda: Custom(
        channels_last, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 3), c=nn.Linear(64, 3)
    ),
    "bias per sample": lambda: dense(lambda self, h: self.c(F.linear(h.tanh(), self.b.weight, h))),
    "cnn": lambda: cnn(norm=True),
    "residual": residual,
    "tied": tied,
    "masked": masked,
    "called twice": lambda: dense(lambda self, h: self.c(self.b(self.b(h).relu()))),
    "in place": lambda: dense(in_place),
    "reused scratch": lambda: dense(reused_scratch),
    "branching": lambda: dense(branching),
    "selecting": lambda: dense(selecting),
    "grouped": lambda: nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3, groups=2), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(64, 3)
    ),
    "down to one position": lambda: nn.Sequential(
        *(nn.Conv2d(1, 4, (6, 7)), nn.Tanh(), nn.Conv2d(4, 5, 3, stride=3, padding=1), nn.Tanh()),
        *(nn.Conv2d(5, 6, (3, 5), padding=(1, 2)), nn.Flatten(), nn.Linear(6, 3)),
    ),
    "lstm": lambda: Custom(
        lambda self, x: self.head(self.lstm(x[:, 0])[0][:, -1]),
        lstm=nn.LSTM(8, 6, 2, batch_first=True),
        head=nn.Linear(6, 3),
    ),
    "transformer": lambda: Custom(
        lambda self, x: self.head(self.encoder(x[:, 0]).mean(1)),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
        head=nn.Linear(8, 3),
    ),
}
WHOLE = {
    "through a view": lambda: dense(through_view),
    "branching on item": lambda: dense(branching_on_item),
    "scaled by item": lambda: dense(scaled_by_item),
    "via numpy": lambda: dense(via_numpy),
    "random": lambda: dense(lambda self, h: self.c(h + 1e-3 * torch.randn_like(h))),
    "scripted": lambda: Custom(
        lambda self, x: self.c(self.a(x.flatten(1)) + self.hidden(x.flatten(1))),
        a=nn.Linear(64, 12),
        hidden=torch.jit.script(nn.Linear(64, 12)),
        c=nn.Linear(12, 3),
    ),
}


def build(name):
    torch.manual_seed(0)
    return (REUSED | WHOLE)[name]()


def scores(name, device, count=40, draws="mutation", **options):
    problem = problem_for(build(name), loader(40), device=device, **options)
    filters = {layer: len(problem.parameters[layer]) for layer in layer_names(problem.parameters)}
    random = np.random.default_rng(0)
    with problem.scoring():
        scorer = Scorer(problem, list(filters))
        return scorer.score([Mutation.draw(filters, random, draws) for _ in range(count)]), scorer.obstacle


@pytest.mark.parametrize("name", [*REUSED, *WHOLE])
def test_every_candidate_scores_as_by_a_whole_pass(name, device):
    found, obstacle = scores(name, device)
    assert found == pytest.approx(scores(name, device, incremental=False)[0], rel=2e-5)
    assert (obstacle is None) == (name in REUSED), obstacle


@pytest.mark.parametrize("cache_bytes", [0, 30_000, 90_000])
@pytest.mark.parametrize("draws", ["mutation", "weight"])
def test_a_small_budget_changes_no_score(cache_bytes, draws):
    found, _ = scores("residual", "cpu", draws=draws, cache_bytes=cache_bytes)
    assert found == pytest.approx(scores("residual", "cpu", draws=draws, incremental=False)[0], rel=2e-5)


@pytest.mark.parametrize("name", ["cnn", "residual", "tied", "in place", "branching", "lstm", "transformer"])
def test_the_same_seed_picks_the_same_winners(name, device):
    ends = []
    for incremental in (True, False):
        network = build(name)
        _, outcomes = run(Greedy(), problem_for(network, device=device, incremental=incremental), 10)
        ends.append((weights_of(network), [outcome.mutation for outcome in outcomes]))
    assert ends[0][1] == ends[1][1]
    assert sum(map(bool, ends[0][1])) > 2
    assert not differing(ends[0][0], ends[1][0])


def test_one_token_s_cache_does_not_hold_the_whole_sequence():
    problem = problem_for(build("lstm"))
    with problem.scoring():
        trace = record(problem.fitness, problem.train.first, {"head": problem.parameters["head.weight"]})
    assert all(leaf.untyped_storage().nbytes() == leaf.nbytes for leaf in trace.leaves.values())


def test_layers_before_the_mutation_do_not_run_again():
    network, calls = cnn(), []
    network[0].register_forward_hook(lambda *_: calls.append(1))
    problem = problem_for(network)
    with problem.scoring():
        scorer = Scorer(problem, layer_names(problem.parameters))
        scorer.score([Mutation("8.weight", None, "add", 0)])
        calls.clear()
        scorer.score([Mutation("8.weight", 1, "add", seed) for seed in range(9)])
    assert not calls


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (F.cross_entropy, True),
        (lambda out, y: F.nll_loss(out.log_softmax(1), y), True),
        (lambda out, y: 2 * ((out - 1) ** 2).mean() + out.abs().sum(), True),
        (lambda out, y: sum([F.cross_entropy(out, y)] * 1200), True),
        (F.nll_loss, False),
        (lambda out, y: F.cross_entropy(out, y) - 5, False),
        (lambda out, y: -2 * F.cross_entropy(out, y), False),
        (lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, -1, 1]), reduction="sum"), False),
        (lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], y.float()), False),
    ],
)
def test_candidates_are_dropped_early_only_for_losses_that_cannot_be_negative(loss, expected):
    problem = problem_for(cnn(), loss=loss)
    with problem.scoring():
        assert never_negative(record(problem.fitness, problem.train.first, problem.parameters)) == expected


def order_for(fitness, batches):
    network = cnn()
    problem = Problem(network, lambda batch, index: fitness(network, batch, index), lambda copy: batches)
    with problem.scoring():
        return hardest_first(problem, find_layers(problem, problem.train.first)[-1])


def test_the_hardest_samples_are_scored_first():
    data = loader()
    images, labels = data.dataset.tensors
    order = order_for(
        lambda network, batch, index: F.cross_entropy(network(batch["images"]), batch["labels"]),
        [{"images": images, "labels": labels} for images, labels in data],
    )
    losses = F.cross_entropy(cnn().eval()(images), labels, reduction="none")
    assert sorted(order.tolist()) == list(range(60))
    assert (losses[order].diff() < 1e-6).all()


@pytest.mark.parametrize(
    "fitness",
    [
        lambda network, batch, index: F.cross_entropy(network(batch[0]), batch[1]) * (index + 1),
        lambda network, batch, index: F.cross_entropy(network(batch[0] - batch[0].mean(0)), batch[1]),
        lambda network, batch, index: F.cross_entropy(network(batch[0]), batch[1], reduction="sum"),
        lambda network, batch, index: F.cross_entropy(network(batch[0].view(20, 1, 8, 8)), batch[1]),
    ],
    ids=["by index", "centred on the batch", "summed", "fixed size"],
)
def test_samples_stay_in_their_batches_if_those_matter(fitness):
    assert order_for(fitness, list(loader(batch_size=20))) is None


def test_caches_after_a_filter_s_change_hold_the_bits_of_new_ones():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3)
    problem, probe = problem_for(nn.Sequential(*layers)), [Mutation("5.weight", 0, "add", 0)]
    names = layer_names(problem.parameters)
    with problem.scoring():
        scorer = Scorer(problem, names)
        scorer.score(probe)
        for winner in (Mutation("2.weight", 11, "divide", 1), Mutation("0.weight", 3, "add", 2)):
            problem.commit({winner.tensor: winner.apply(problem.parameters[winner.tensor])})
            scorer.changed(winner)
            assert scorer.score(probe) == Scorer(problem, names).score(probe)
