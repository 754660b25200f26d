"""A Subspace search under way: where it starts, what moves, and what the network is left holding."""

import logging
from dataclasses import dataclass, field, replace
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pstl_lightning.search.batches import STEP_SAMPLES, grouped
from pstl_lightning.search.credit import SampleFitness
from pstl_lightning.search.descent import Descent
from pstl_lightning.search.judge import Judge, held_out
from pstl_lightning.search.layers import Layer, find_layers
from pstl_lightning.search.moves import Entries, Move, Span, output_unit, weights_at
from pstl_lightning.search.output_noise import OutputNoise
from pstl_lightning.search.output_scale import best_scale, scaled
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.rebuild import Proposal, propose
from pstl_lightning.search.recording import Tracer
from pstl_lightning.search.replays import Replays
from pstl_lightning.search.strategy import Findings, Outcome, Search
from pstl_lightning.search.weight_noise import WeightNoise

if TYPE_CHECKING:
    from pstl_lightning.search.subspace import Subspace

log = logging.getLogger(__name__)

_STEPS = 16
_WIDE_OUTPUTS, _MANY_COEFFICIENTS = 1024, 4096
_FEW_DIRECTIONS = 32
"""One number per candidate cannot steer many coefficients."""


@dataclass(frozen=True)
class _Plan:
    """What the first look at the problem decided."""

    moving: list[str]
    objection: str | None
    """Why there is no credit per sample."""
    traceable: bool
    start: dict[str, Tensor]
    """The weights that the coefficients move away from."""
    rebuilt: list[str]
    note: str | None


@dataclass(frozen=True)
class _Standing:
    """How the weights in the network compare."""

    given: float
    best: Tensor
    """Each judged sample's fitness under the best weights so far."""
    held: float
    fitness: float
    accepted: bool = False


@dataclass
class _Team:
    """Layers whose slopes one kind of noise measures."""

    noise: OutputNoise | WeightNoise
    steps: int
    rate: float
    names: list[str] = field(default_factory=list)


class SubspaceSearch(Search):
    """Each generation takes some steps and offers their running average to the judge."""

    def __init__(self, options: "Subspace", problem: Problem, state: dict[str, Any] | None) -> None:
        self._options, self._problem, self._samples = options, problem, SampleFitness(problem)
        layers = find_layers(problem, problem.train.first)
        self._plan = plan = _Plan(**state["plan"]) if state else self._decide(layers)
        self._layers = {layer.weight: layer for layer in layers if layer.weight in plan.moving}
        self._validation, self._room = held_out(problem), problem.budget.left
        self._spans: dict[str, dict[str, Any]] = state["spans"] if state else {}
        self._prepare()
        if state:
            self._standing = _Standing(**state["standing"])
            self._descents = {name: Descent(**descent) for name, descent in state["descents"].items()}
        else:
            self._standing = self._stand(accepted=False)
            self._descents = {
                name: Descent.at_rest(move.shape, problem.device) for name, move in self._moves.items()
            }
        because = f", because {plan.objection}" if plan.objection else ""
        log.info("Subspace takes credit %s%s.", self.findings().credit, because)

    def _decide(self, layers: list[Layer]) -> _Plan:
        problem, options = self._problem, self._options
        moving = [layer for layer in layers if problem.parameters[layer.weight].ndim > 1] or layers
        moving = moving[-(options.layers or 2) :]
        objection = self._samples.objection(moving[-1])
        if options.layers is None and len(moving) == 2 and moving[0].module is not None:
            outputs = prod(moving[0].output_shape[1:]), len(moving[0].module.weight) * _FEW_DIRECTIONS
            moving = (
                moving[1:]
                if (outputs[1] > _MANY_COEFFICIENTS if objection else outputs[0] > _WIDE_OUTPUTS)
                else moving
            )
        names = [name for layer in moving for name in layer.names]
        traceable = Tracer(problem, problem.fitness, names)(problem.train.first).obstacle is None
        proposal = Proposal()
        if options.rebuild and traceable and not objection:
            dense = [layer for layer in moving if problem.parameters[layer.weight].ndim == 2]
            proposal = propose(problem, self._samples, layers, dense) if dense else proposal
        start = problem.weights(names) | proposal.weights
        if traceable and not proposal.weights:
            start |= scaled(problem, moving[-1], best_scale(problem, moving[-1])[0])
        rebuilt = [layer.weight for layer in layers if layer.weight in proposal.weights]
        return _Plan([layer.weight for layer in moving], objection, traceable, start, rebuilt, proposal.note)

    def _prepare(self) -> None:
        """Find each layer's directions, unless they are known, and fill the caches."""
        problem, options, plan = self._problem, self._options, self._plan
        problem.budget.left = self._room
        names = [name for layer in self._layers.values() for name in layer.names]
        fitness = problem.fitness if plan.objection else self._samples.exact
        lenient = self._validation is not None and not plan.objection
        self._judge = Judge(problem, fitness, self._validation or problem.train, names, lenient)
        self._training = Replays(problem, problem.fitness, names)
        size, pairs = problem.train.first.size, options.population // 2
        plain = [layer for layer in self._layers.values() if layer.module is not None]
        by_sample = [layer for layer in plain if not plan.objection and layer.output_shape[0] == size]
        self._teams: list[_Team] = []
        with problem.trying(plan.start):
            self._moves: dict[str, Move] = {}
            if by_sample:
                noise = OutputNoise(problem, self._samples, by_sample, options.samples, pairs)
                unknown = by_sample[0].weight not in self._spans
                inputs = noise.inputs() if unknown else [None] * len(by_sample)
                spans = [
                    self._span(*pair, options.directions) for pair in zip(by_sample, inputs, strict=True)
                ]
                del inputs
                noise.prepare(spans)
                self._add_team(noise, spans, by_sample, _STEPS if plan.traceable else _STEPS // 4)
            if others := [layer for layer in self._layers.values() if layer not in by_sample]:
                moves: list[Move] = [
                    self._span(layer, None, min(options.directions, _FEW_DIRECTIONS))
                    if layer in plain
                    else Entries(problem, layer)
                    for layer in others
                ]
                cheap = plan.traceable and all(layer in plain for layer in others)
                self._add_team(
                    WeightNoise(problem, moves, self._training, pairs), moves, others, _STEPS if cheap else 1
                )

    def _add_team(
        self, noise: OutputNoise | WeightNoise, moves: Any, layers: list[Layer], steps: int
    ) -> None:
        if (
            self._teams
        ):  # beside credit per sample these slopes are mostly noise, so they get few, short steps
            steps, rate = 1, self._options.rate / 3
        else:
            steps = self._options.steps or steps
            rate = self._options.rate * max(_STEPS / steps, 1) ** 0.5
        self._teams.append(_Team(noise, steps, rate, [layer.weight for layer in layers]))
        self._moves |= zip(self._teams[-1].names, moves, strict=True)

    def _span(self, layer: Layer, rows: Tensor | None, most: int) -> Span:
        problem = self._problem
        if layer.weight not in self._spans:
            if rows is None:
                random, batches = (
                    generator(problem.seed, "rows"),
                    next(grouped(problem.train, 4 * STEP_SAMPLES)),
                )
                rows = layer.rows_of(problem, batches, 4096, random)
            span = Span.of(problem, layer, rows, most)
            unit = output_unit(problem, layer, is_last=layer.weight == self._plan.moving[-1])
            self._spans[layer.weight] = {"basis": span.basis, "mean": span.mean, "unit": unit}
        return Span(problem, layer, **self._spans[layer.weight])

    def _stand(self, accepted: bool) -> _Standing:
        problem, values = self._problem, self._judge.whole()
        held = given = float(values.mean())
        if accepted:
            with problem.trying(problem.originals):
                given = float(self._judge.whole().mean())
        return _Standing(
            given, values, held, problem.mean_fitness(problem.train) if self._validation else held, accepted
        )

    def advance(self, generation: int) -> Outcome:
        problem, plan, standing = self._problem, self._plan, self._standing
        descents, candidates = dict(self._descents), 0
        with problem.trying(plan.start):
            for team in self._teams:
                others = [
                    name
                    for name in descents
                    if name not in team.names and isinstance(team.noise, WeightNoise)
                ]
                with problem.trying(self._averages(descents, others)):
                    descents |= self._descend(team, generation, [descents[name] for name in team.names])
                layers = len(team.names) if isinstance(team.noise, OutputNoise) else 1
                candidates += team.steps * layers * (self._options.population // 2 * 2)
            output = self._layers[plan.moving[-1]].names if plan.traceable else []
            verdict = self._judge.choose(
                self._averages(descents, list(descents)), output, standing.given, standing.best
            )
            if verdict:
                weights, values = verdict
                fitness = held = float(values.mean())
                if self._validation:
                    fitness = float(self._training.per_candidate(problem.train, lambda _: weights, 1).mean())
                best = standing.best if standing.best.mean() < held else values
                standing = replace(standing, best=best, held=held, fitness=fitness, accepted=True)

        change = ""
        if verdict:
            problem.commit(plan.start | weights)
            rebuilt = plan.rebuilt and not self._standing.accepted
            change = f"{', '.join(plan.rebuilt)}: rebuild" if rebuilt else f"{', '.join(plan.moving)}: move"
        self._descents, self._standing = descents, standing
        return Outcome(standing.fitness, change, candidates, standing.held if self._validation else None)

    def _descend(self, team: _Team, generation: int, descents: list[Descent]) -> dict[str, Descent]:
        first, units = generation * team.steps, [self._moves[name].unit for name in team.names]
        groups: Any = islice(team.noise.groups(first), team.steps)
        for step, group in enumerate(groups, first):
            slopes = team.noise.slopes(group, [descent.position for descent in descents], step)
            descents = [
                descent.step(slope, team.rate, unit, self._options.pull)
                for descent, slope, unit in zip(descents, slopes, units, strict=True)
            ]
        return dict(zip(team.names, descents, strict=True))

    def _averages(self, descents: dict[str, Descent], names: list[str]) -> dict[str, Tensor]:
        return weights_at([self._moves[name] for name in names], [descents[name].average for name in names])

    def refresh(self) -> None:
        self._prepare()
        self._standing = self._stand(self._standing.accepted)

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": dict(vars(self._plan)),
            "spans": self._spans,
            "standing": dict(vars(self._standing)),
            "descents": {name: dict(vars(descent)) for name, descent in self._descents.items()},
        }

    def findings(self) -> Findings:
        plan, accepted = self._plan, self._standing.accepted
        notes = [f"Each candidate got one number, because {plan.objection}."] if plan.objection else []
        if not accepted:
            judged = "validation" if self._validation else "training"
            notes.append(
                f"No proposal had a better {judged} fitness than the given weights, so they were kept."
            )
        elif plan.note:
            notes.append(plan.note)
        return Findings(
            "per candidate" if plan.objection else "per sample", plan.rebuilt if accepted else [], notes
        )
