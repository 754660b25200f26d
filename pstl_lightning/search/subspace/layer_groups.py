"""How slopes are estimated: the moving layers, grouped by the kind of noise that suits them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from torch import Tensor

from pstl_lightning.messages import tracked
from pstl_lightning.search.batches import STEP_SAMPLES, grouped
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.cache import ReplayCache
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.adam import Adam
from pstl_lightning.search.subspace.basis import measure_scales
from pstl_lightning.search.subspace.layer_selection import FEW_DIRECTIONS, Selection
from pstl_lightning.search.subspace.output_noise import OutputNoise
from pstl_lightning.search.subspace.parameterization import Entries, Parameterization, Span
from pstl_lightning.search.subspace.weight_noise import WeightNoise

_STEPS = 16
_RIDGE = 4.0
"""Times ``pull``, the precision of a lone output layer's prior, per squared unit."""


class Noise(Protocol):
    """Estimates slopes from forward passes."""

    def groups(self, first: int) -> Iterator[Any]:
        """Yield the samples of step ``first`` and those after it, without end."""

    def slopes(self, samples: Any, coefficients: list[Tensor], step: int, /) -> list[Tensor]:
        """Return the fitness's slopes along each layer's coefficients."""


@dataclass(frozen=True)
class LayerGroup:
    """Layers that take their steps together."""

    noise: Noise
    moves: dict[str, Parameterization]
    steps: int
    rate: float
    decay: float
    ridge: float
    candidates: int
    """Per step."""

    def descend(self, generation: int, descents: dict[str, Adam], shown: bool) -> dict[str, Adam]:
        """Return the layers' states after a generation's steps."""
        first, mine = generation * self.steps, [descents[name] for name in self.moves]
        steps = tracked(islice(self.noise.groups(first), self.steps), "Steps", self.steps, shown)
        for step, group in enumerate(steps, first):
            slopes = self.noise.slopes(group, [descent.position for descent in mine], step)
            mine = [
                descent.step(slope.add(descent.position, alpha=self.ridge), self.rate, move.unit, self.decay)
                for descent, slope, move in zip(mine, slopes, self.moves.values(), strict=True)
            ]
        return dict(zip(self.moves, mine, strict=True))


Spans = dict[str, dict[str, Any]]
"""Each layer's directions and scales, as they go into checkpoints."""


class MirroredNoise:
    """Gives credit per sample to the layers that can take it, and one number per candidate to the rest.

    The options are those of :class:`~pstl_lightning.search.Subspace`.
    """

    def __init__(
        self, population: int, steps: int | None, directions: int, rate: float, pull: float, samples: int
    ) -> None:
        self.population, self.steps, self.directions = population, steps, directions
        self.rate, self.pull, self.samples = rate, pull, samples

    def form(
        self, problem: Problem, selection: Selection, spans: Spans, training: ReplayCache, share: float
    ) -> list[LayerGroup]:
        """Group the moving layers, adding what ``spans`` lacks. The network holds the starting weights.

        Credit per sample takes this ``share`` of the samples, and its root of the steps.
        """
        size, layers = None if selection.objection else problem.train.first.size, selection.moving
        by_sample = [layer for layer in layers if layer.module is not None and layer.output_shape[0] == size]
        others, pairs, groups = (
            [layer for layer in layers if layer not in by_sample],
            self.population // 2,
            [],
        )

        def span(layer: Layer, rows: Tensor | None, most: int, whiten: bool) -> Span:
            if rows is not None:
                found = Span.of(problem, layer, rows, most, whiten)
                unit, temperature = measure_scales(problem, layer, is_last=layer is layers[-1])
                scales = {"unit": unit, "temperature": temperature}
                spans[layer.weight] = {"basis": found.basis, "mean": found.mean, **scales}
            return Span(problem, layer, **spans[layer.weight])

        if by_sample:
            noise = OutputNoise(
                problem, SampleFitness(problem), by_sample, round(share * self.samples), pairs
            )
            # One layer at the end is a regression on fixed features, for which a plain ridge prior does best.
            lone = len(by_sample) == 1
            inputs = [None] * len(by_sample) if by_sample[0].weight in spans else noise.inputs()
            own = [span(*pair, self.directions, not lone) for pair in zip(by_sample, inputs, strict=True)]
            del inputs
            noise.prepare(own)
            ridge = (
                lone * _RIDGE * self.pull * own[-1].temperature / (problem.train.samples * own[-1].unit ** 2)
            )
            pace = self._pace(round(share**0.5 * _STEPS) if selection.traceable else _STEPS // 4)
            moves: dict[str, Parameterization] = {each.layer.weight: each for each in own}
            groups.append(
                LayerGroup(noise, moves, *pace, 0 if ridge else self.pull, ridge, 2 * pairs * len(own))
            )
        if others:
            moves, most = {}, min(self.directions, FEW_DIRECTIONS)
            for layer in others:
                rows = None
                if layer.module is not None and layer.weight not in spans:
                    batches = next(grouped(problem.train, 4 * STEP_SAMPLES))
                    rows = layer.rows_of(problem, batches, 4096, generator(problem.seed, "rows"))
                moves[layer.weight] = (
                    Entries(problem, layer) if layer.module is None else span(layer, rows, most, True)
                )
            cheap = selection.traceable and all(layer.module is not None for layer in others)
            # Beside credit per sample these slopes are mostly noise, so they get one short step.
            pace = (1, self.rate / 4) if groups else self._pace(_STEPS if cheap else 1)
            weight_noise = WeightNoise(problem, list(moves.values()), training, pairs)
            groups.append(LayerGroup(weight_noise, moves, *pace, self.pull, 0, 2 * pairs))
        return groups

    def _pace(self, default: int) -> tuple[int, float]:
        """Return the steps of a generation and their size: fewer steps are longer."""
        steps = self.steps or default
        return steps, self.rate * max(_STEPS / steps, 1) ** 0.5
