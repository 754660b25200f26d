"""The moving layers, grouped by the kind of noise that measures their slopes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from torch import Tensor

from pstl_lightning.search.batches import STEP_SAMPLES, grouped
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.cache import ReplayCache
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.adam import Descent
from pstl_lightning.search.subspace.basis import measure_units
from pstl_lightning.search.subspace.layer_selection import FEW_DIRECTIONS, Plan
from pstl_lightning.search.subspace.output_noise import OutputNoise
from pstl_lightning.search.subspace.parameterization import Entries, Move, Span
from pstl_lightning.search.subspace.weight_noise import WeightNoise

_STEPS = 16
_RIDGE = 4.0
"""Times ``pull``, the precision of a lone output layer's prior, per squared unit."""


class Options(Protocol):
    """The options of :class:`~pstl_lightning.search.Subspace`."""

    population: int
    steps: int | None
    layers: int | None
    directions: int
    rate: float
    pull: float
    samples: int
    rebuild: bool


@dataclass(frozen=True)
class Team:
    """Layers that take their steps together."""

    noise: OutputNoise | WeightNoise
    moves: dict[str, Move]
    steps: int
    rate: float
    decay: float
    ridge: float
    candidates: int
    """Per step."""

    def descend(self, generation: int, descents: dict[str, Descent]) -> dict[str, Descent]:
        """Return the team's layers after a generation's steps."""
        first, mine = generation * self.steps, [descents[name] for name in self.moves]
        groups: Any = islice(self.noise.groups(first), self.steps)
        for step, group in enumerate(groups, first):
            slopes = self.noise.slopes(group, [descent.position for descent in mine], step)
            mine = [
                descent.step(slope.add(descent.position, alpha=self.ridge), self.rate, move.unit, self.decay)
                for descent, slope, move in zip(mine, slopes, self.moves.values(), strict=True)
            ]
        return dict(zip(self.moves, mine, strict=True))


@dataclass(frozen=True)
class Teams:
    """Forms the teams. The network must hold the plan's starting weights."""

    problem: Problem
    options: Options
    plan: Plan
    spans: dict[str, dict[str, Any]]
    """Each layer's directions and units. Those that are missing get measured and added."""

    def form(self, layers: Sequence[Layer], training: ReplayCache) -> list[Team]:
        """Give credit per sample to the layers that can take it, and one number per candidate to the rest."""
        size = None if self.plan.objection else self.problem.train.first.size
        by_sample = [layer for layer in layers if layer.module is not None and layer.output_shape[0] == size]
        teams = [self._by_sample(by_sample)] if by_sample else []
        if others := [layer for layer in layers if layer not in by_sample]:
            teams.append(self._by_candidate(others, training, alone=not teams))
        return teams

    def _by_sample(self, layers: list[Layer]) -> Team:
        problem, options, pairs = self.problem, self.options, self.options.population // 2
        noise = OutputNoise(problem, SampleFitness(problem), layers, options.samples, pairs)
        # One layer at the end is a regression on fixed features, for which a plain ridge prior does best.
        lone = len(layers) == 1
        if layers[0].weight not in self.spans:
            for layer, rows in zip(layers, noise.inputs(), strict=True):
                self._measure(layer, rows, options.directions, whiten=not lone)
        spans = {layer.weight: Span(problem, layer, **self.spans[layer.weight]) for layer in layers}
        noise.prepare(list(spans.values()))
        last = spans[layers[-1].weight]
        ridge = lone * _RIDGE * options.pull * last.temperature / (problem.train.samples * last.unit**2)
        steps, rate = self._pace(_STEPS if self.plan.traceable else _STEPS // 4)
        return Team(
            noise, dict(spans), steps, rate, 0 if ridge else options.pull, ridge, 2 * pairs * len(layers)
        )

    def _by_candidate(self, layers: list[Layer], training: ReplayCache, alone: bool) -> Team:
        problem, options, pairs = self.problem, self.options, self.options.population // 2
        moves: dict[str, Move] = {}
        for layer in layers:
            if layer.module is None:
                moves[layer.weight] = Entries(problem, layer)
                continue
            if layer.weight not in self.spans:
                batches = next(grouped(problem.train, 4 * STEP_SAMPLES))
                rows = layer.rows_of(problem, batches, 4096, generator(problem.seed, "rows"))
                self._measure(layer, rows, min(options.directions, FEW_DIRECTIONS), whiten=True)
            moves[layer.weight] = Span(problem, layer, **self.spans[layer.weight])
        cheap = self.plan.traceable and all(layer.module is not None for layer in layers)
        # Beside credit per sample these slopes are mostly noise, so they get one short step.
        steps, rate = self._pace(_STEPS if cheap else 1) if alone else (1, options.rate / 4)
        noise = WeightNoise(problem, list(moves.values()), training, pairs)
        return Team(noise, moves, steps, rate, options.pull, 0, 2 * pairs)

    def _pace(self, default: int) -> tuple[int, float]:
        """Return the steps of a generation and their size: fewer steps are longer."""
        steps = self.options.steps or default
        return steps, self.options.rate * max(_STEPS / steps, 1) ** 0.5

    def _measure(self, layer: Layer, rows: Tensor, most: int, whiten: bool) -> None:
        span = Span.of(self.problem, layer, rows, most, whiten)
        unit, temperature = measure_units(self.problem, layer, is_last=layer.weight == self.plan.moving[-1])
        self.spans[layer.weight] = {
            "basis": span.basis,
            "mean": span.mean,
            "unit": unit,
            "temperature": temperature,
        }
