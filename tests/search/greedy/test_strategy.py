import copy
import math
from collections import Counter

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from pstl_lightning import Greedy, InputError, ParameterSearch
from pstl_lightning.search.greedy.mutation import OPERATIONS, Mutation
from pstl_lightning.search.strategy import beats
from pstl_lightning.seeding import derive_seed
from tests.toys import (
    QUIET,
    Classifier,
    blobs,
    cnn,
    differing,
    loader,
    mean_loss,
    problem_for,
    run,
    weights_of,
)


def algorithm_1(network, data, generations, population, seed):
    """The thesis's pseudocode, with a copy of the network per candidate. Only the draws are shared."""
    best = copy.deepcopy(network)
    filters = {name: len(tensor) for name, tensor in best.named_parameters() if name.endswith("weight")}
    for generation in range(generations):
        random = np.random.default_rng(derive_seed(seed, "generation", generation))
        candidates = [best]
        while len(candidates) < population:
            drawn, child = Mutation.draw(filters, random, "mutation"), copy.deepcopy(best)
            weights = child.get_parameter(drawn.tensor).data
            part = weights if drawn.filter is None else weights[drawn.filter]
            {"add": part.add_, "subtract": part.sub_, "multiply": part.mul_, "divide": part.div_}[
                drawn.operation
            ](drawn.scalar)
            candidates.append(child)
        for candidate in candidates[1:]:
            if mean_loss(candidate, data) < mean_loss(best, data) * (1 - 1e-4):
                best = candidate
    return best


@pytest.mark.parametrize("seed", [0, 1])
def test_the_loop_ends_where_a_plain_algorithm_1_does(seed):
    module, data = Classifier(), loader(50)
    expected = algorithm_1(module, data, 12, 10, seed)
    search = ParameterSearch(Greedy(scale_output=False), seed=seed)
    assert differing(weights_of(module), weights_of(expected))
    pl.Trainer(max_epochs=12, callbacks=[search], **QUIET).fit(module, data)
    assert not differing(weights_of(module), weights_of(expected))
    assert search.history[-1]["fitness"] == pytest.approx(mean_loss(expected, data), rel=1e-5)


def test_layers_operations_and_scopes_are_drawn_evenly():
    random = np.random.default_rng(0)
    drawn = [Mutation.draw({"small": 2, "large": 200}, random, "mutation") for _ in range(4000)]
    for counts in (
        Counter(mutation.tensor for mutation in drawn),
        Counter(mutation.operation for mutation in drawn),
        Counter(mutation.filter is None for mutation in drawn),
    ):
        assert max(counts.values()) < 1.15 * min(counts.values())
    assert {mutation.operation for mutation in drawn} == set(OPERATIONS)


@given(
    st.sampled_from(list(OPERATIONS)), st.sampled_from([None, 0, 2]), st.integers(0, 2**32 - 1), st.booleans()
)
def test_a_mutation_changes_its_part_by_values_from_0_to_1(operation, filter, seed, per_weight):
    before, mask = torch.ones(3, 5), torch.arange(15).view(3, 5) != 11
    after = Mutation("w", filter, operation, seed, "weight" if per_weight else "mutation").apply(before, mask)
    values = {"add": after - 1, "subtract": 1 - after, "multiply": after, "divide": 1 / after}[operation]
    touched = mask & torch.tensor([[filter in (None, row)] for row in range(3)])
    assert after[~touched].eq(1).all() and before.eq(1).all()
    assert values[touched].min() >= 0 and values[touched].max() <= 1
    assert (len(values[touched].unique()) > 1) == per_weight


def test_a_winner_needs_a_margin_and_a_finite_fitness():
    assert beats(0.9998, 1) and not beats(0.99995, 1)
    assert beats(-1.0002, -1) and not beats(-1.00005, -1)
    assert not any(beats(value, 1) for value in (math.nan, -math.inf, math.inf))
    assert beats(5, math.nan) and beats(5, math.inf)


def confidently_wrong():
    network, (images, labels) = cnn(), blobs()
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(network(images), (labels + 1) % 3).backward()
        optimizer.step()
    return network


def test_defaults_never_kill_a_confidently_wrong_network():
    source, images = confidently_wrong(), blobs()[0]

    def dead(strategy, seed):
        network = copy.deepcopy(source)
        run(strategy, problem_for(network, seed=seed), 12)
        with torch.no_grad():
            return float(network.eval()[:-1](images).std(0).max()) < 1e-4

    assert any(dead(Greedy(scale_output=False), seed) for seed in range(6))
    assert not any(dead(Greedy(), seed) for seed in range(6))


@pytest.mark.parametrize("seed", range(3))
def test_a_mutation_cannot_win_by_fading_a_useless_network_out(seed):
    network = confidently_wrong()
    network[-1].weight.data *= 20
    search = ParameterSearch(Greedy(), seed=seed)
    pl.Trainer(max_epochs=12, callbacks=[search], **QUIET).fit(Classifier(network), loader())
    assert search.history[0]["mutation"].split("; ")[0].endswith("scale 0.02")
    uniform_guess = math.log(3)
    assert all(entry["fitness"] < uniform_guess for entry in search.history[1:] if entry["mutation"])


@pytest.mark.parametrize("options", [{"population": 1}, {"generations": 0}, {"draws": "layer"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Greedy(**options)
