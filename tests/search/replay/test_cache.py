import torch
from torch.nn import functional as F

from pstl_lightning.search.replay.cache import ReplayCache
from tests.toys import cnn, loader, mean_loss, problem_for


def scores_of_scaled_heads(network, loss, factors):
    problem = problem_for(network, loader(), loss=loss)
    name = [name for name in problem.parameters if name.endswith("weight")][-1]
    given = problem.parameters[name].detach().clone()
    with problem.scoring():
        cache = ReplayCache(problem, problem.fitness, [name])
        values = cache.per_candidate(problem.train, lambda at: {name: given * factors[at]}, len(factors))
    return values.mean(1)


def test_a_trace_from_the_first_candidate_scores_the_others():
    factors = [0.0, 3.0, -1.0]
    expected = []
    for factor in factors:
        network = cnn()
        with torch.no_grad():
            network[-1].weight *= factor
        expected.append(mean_loss(network, loader()))

    torch.testing.assert_close(
        scores_of_scaled_heads(cnn(), F.cross_entropy, factors), torch.tensor(expected)
    )


def test_a_fitness_outside_torch_is_run_on_the_candidates_alone():
    network = cnn()
    given = network[-1].weight.detach().clone()
    tried = set()

    def loss(outputs, labels):
        tried.add(round(float(network[-1].weight.norm() / given.norm()), 3))
        return torch.tensor(F.cross_entropy(outputs, labels).item())

    scores_of_scaled_heads(network, loss, [2.0, 3.0])

    assert tried == {2.0, 3.0}
