"""The thesis's Algorithm 1."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from pstl_lightning.errors import InputError, require_at_least
from pstl_lightning.search.greedy.mutation import Draws, Mutation
from pstl_lightning.search.greedy.ordering import hardest_first
from pstl_lightning.search.greedy.scorer import Scorer
from pstl_lightning.search.layers import find_layers
from pstl_lightning.search.output_scale import FACTORS, best_scale, scaled
from pstl_lightning.search.parameters import layer_names
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.strategy import (
    Findings,
    Outcome,
    Search,
    Strategy,
    announce,
    bar,
    beats,
)
from pstl_lightning.seeding import derive_seed

_DEAD = 1e-3
"""A network is dead once its features vary this much less among samples than they did."""


class Greedy(Strategy):
    """Mutate a layer or a filter at random, and keep the best of each generation (the thesis's Algorithm 1).

    Example::

        ParameterSearch(Greedy(population=10))

    Args:
        generations: How many generations the CLI runs. In your own Trainer, ``max_epochs`` decides.
        population: Candidates per generation, counting the parent.
        draws: Whether a mutation draws one value from 0 to 1, or one per weight. The thesis allows both.
        scale_output: First scale the output layer by the best of 30 factors, and let no mutation win by
            making the network ignore its input. Without it the search is the thesis's to the letter, and
            can wreck a confidently wrong network.
    """

    # Its weights have passed no held-out test, and a few validation samples would hide a large gain.
    yields_to_training = True

    def __init__(
        self,
        generations: int = 50,
        population: int = 10,
        draws: Draws = "mutation",
        scale_output: bool = True,
    ) -> None:
        require_at_least(1, generations=generations)
        require_at_least(2, population=population)
        if draws not in ("mutation", "weight"):
            raise InputError(f"draws is {draws!r}. Choose 'mutation' or 'weight'.")
        self.generations, self.population = generations, population
        self.draws, self.scale_output = draws, scale_output

    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> Search:
        """Begin or continue a search."""
        return _GreedySearch(self, problem, _State(**state) if state else _State())


@dataclass(frozen=True)
class _State:
    fitness: float | None = None
    spread: float = 0.0
    """How much the output layer's input varied among samples at the start."""
    factor: float = 1.0
    silent: float = math.inf
    """The fitness of an output of zeros, if even the smallest factor was too large."""
    order: Tensor | None = None
    """The order in which samples are scored. It is kept, since another one would round differently."""


class _GreedySearch(Search):
    def __init__(self, options: Greedy, problem: Problem, state: _State) -> None:
        self._options, self._problem, self._state = options, problem, state
        layers = {name: problem.parameters[name] for name in layer_names(problem.parameters)}
        self._filters = {name: len(tensor) if tensor.ndim else 0 for name, tensor in layers.items()}
        self._output = find_layers(problem, problem.train.first)[-1]
        self._scorer = Scorer(problem, list(layers), state.order)
        names = [*layers, *(self._output.names if options.scale_output else ())]
        announce(problem, "Greedy", {name: problem.parameters[name].numel() for name in names})

    def advance(self, generation: int) -> Outcome:
        problem, options, state = self._problem, self._options, self._state
        scaling: dict[str, Tensor] = {}
        if generation == 0 and options.scale_output:
            factor, fitness = best_scale(problem, self._output)
            scaling, state = scaled(problem, self._output, factor), _State(fitness, self._spread(), factor)
        best = problem.mean_fitness(problem.train) if state.fitness is None else state.fitness
        if state.factor == min(FACTORS) and (scaling or state.fitness is None):
            with problem.trying(scaled(problem, self._output, 0.0)):
                state = replace(state, silent=problem.mean_fitness(problem.train))

        random = np.random.default_rng(derive_seed(problem.seed, "generation", generation))
        mutations = [
            Mutation.draw(self._filters, random, options.draws) for _ in range(options.population - 1)
        ]
        winner, weights = None, {}
        with problem.trying(scaling):
            if generation == 0:
                state = replace(state, order=hardest_first(problem, self._output))
                self._scorer = Scorer(problem, list(self._filters), state.order)
            scores = self._scorer.score(mutations, bar(min(best, state.silent)))
            for mutation, fitness in zip(mutations, scores, strict=True):
                if beats(fitness, min(best, state.silent)):
                    mutated = {mutation.tensor: mutation.apply(problem.parameters[mutation.tensor])}
                    if mutation.filter is not None or self._survives(mutated, state.spread):
                        winner, weights, best = mutation, mutated, fitness

        problem.commit(scaling | weights)
        self._state = replace(state, fitness=best)
        if winner:
            self._scorer.changed(winner)
        changes = (
            [f"{self._output.weight}: scale {state.factor:.3g}"] if scaling and state.factor != 1 else []
        )
        changes += [str(winner)] if winner else []
        return Outcome(best, "; ".join(changes), len(mutations) + len(FACTORS) * bool(scaling))

    def _spread(self) -> float:
        if self._output.module is None:
            return 0.0
        inputs = self._output.inputs(self._problem, self._problem.train.first)
        return sum(float((features - features.mean(0)).abs().mean()) for features in inputs)

    def _survives(self, weights: dict[str, Tensor], spread: float) -> bool:
        if not spread:
            return True
        with self._problem.trying(weights):
            return self._spread() > _DEAD * spread

    def refresh(self) -> None:
        self._state = replace(self._state, fitness=None, order=None)
        self._scorer = Scorer(self._problem, list(self._filters))

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._state))

    def findings(self) -> Findings:
        obstacle = self._scorer.obstacle
        return Findings(
            notes=[f"Candidates took whole forward passes, because {obstacle}."] if obstacle else []
        )
