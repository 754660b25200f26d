import pytest
import torch

from pstl_lightning.networks.grid_policy import EdgeGraph, GridPolicy
from pstl_lightning.networks.map_policy import MapPolicy

EDGES = torch.tensor([(0, 1), (0, 2), (1, 2), (2, 5), (3, 7), (4, 5), (5, 6), (5, 7)])
WEIGHT = torch.linspace(0.2, 3, len(EDGES))


@pytest.fixture
def state():
    torch.manual_seed(0)
    return torch.rand(12), EdgeGraph(9, EDGES, WEIGHT), torch.rand(2, 9, 8), torch.tensor([0, 3])


def plain_value(policy, facts, nodes, current):
    """The published network, an edge at a time."""
    nodes = policy.nodes(nodes).relu()
    for layer in policy.edge_layers:
        edges = [
            sum(layer(torch.cat([nodes[a], nodes[b], weight[None]])).relu() for a, b in (ends, ends[::-1]))
            / 2
            for ends, weight in zip(EDGES.tolist(), WEIGHT, strict=True)
        ]
        edges, own = torch.stack(edges), [(node == EDGES).any(1) for node in range(9)]
        nodes = nodes + torch.stack([edges[mine].sum(0) / max(mine.sum(), 1) for mine in own])
    heard = (policy.key(nodes) @ policy.query(nodes[current])).softmax(0) @ policy.message(nodes)
    spread = edges.mean(0), edges.var(0, correction=0), edges.amax(0), edges.amin(0)
    return policy.value(torch.cat([policy.facts(facts).relu(), *spread, heard, nodes[current]]))[0]


@pytest.mark.parametrize("cached", [1, 1000])
def test_the_thesis_policy_and_its_gradients_are_the_plain_ones(state, cached, monkeypatch):
    monkeypatch.setattr("pstl_lightning.networks.grid_policy._CACHED_EDGES", cached)
    policy, (facts, _, nodes, current) = GridPolicy(), state
    plain = torch.stack([plain_value(policy, facts, *own) for own in zip(nodes, current, strict=True)])
    trunk = [*policy.nodes.parameters(), *policy.edge_layers.parameters()]
    found = [(value, torch.autograd.grad(value.sum(), trunk)) for value in (policy(*state)[1], plain)]
    torch.testing.assert_close(*found)


def test_the_thesis_policy_has_the_published_size(state):
    policy = GridPolicy()
    total = sum(parameter.numel() for parameter in policy.parameters())
    assert total == pytest.approx(126_000, rel=0.01)
    assert sum(p.numel() for p in policy.hidden.parameters()) / total == pytest.approx(0.93, abs=0.005)
    logits, value = policy(*state)
    assert (logits.shape, value.shape) == ((2, 128, 128), (2,))


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (7, 8), (41, 45), (30, 33), (127, 128)])
def test_a_window_is_a_cut_from_the_whole_grid(state, rows, columns):
    policy = GridPolicy()
    for layer in (*policy.doublings, policy.head):
        torch.nn.init.uniform_(layer.bias)
    window = tuple(slice((128 - count) // 2, (128 + count) // 2) for count in (rows, columns))
    torch.testing.assert_close(policy(*state, window)[0], policy(*state)[0][(slice(None), *window)])


def test_the_map_policy_starts_as_the_prior_and_hears_neighbours():
    torch.manual_seed(0)
    policy, features = MapPolicy(3, 2), torch.rand(4, 3)
    graph = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), torch.tensor([1, 0.5, 0.5, 1])
    assert not policy(features, *graph)[0].any()
    torch.nn.init.normal_(policy.head.weight)
    before = policy(features, *graph)[0]
    features[0] += 1
    assert (policy(features, *graph)[0] != before).any(dim=1).tolist() == [True, True, True, False]
