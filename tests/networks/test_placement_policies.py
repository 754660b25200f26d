import pytest
import torch

from pstl_lightning.networks.grid_policy import GridPolicy
from pstl_lightning.networks.map_policy import MapPolicy


@pytest.fixture
def state():
    torch.manual_seed(0)
    return (
        torch.rand(12),
        torch.rand(2, 9, 8),
        torch.randint(9, (14, 2)),
        torch.rand(14),
        torch.tensor([0, 3]),
    )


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
