"""The adaptive search that the thesis leaves as future work."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import Tensor

from pstl_lightning.errors import require_at_least
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.layers import find_layers, names_of
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.readout import Readout, Unsolvable
from pstl_lightning.search.readout.heads import has_taps, output_layers
from pstl_lightning.search.replay.cache import ReplayCache
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.strategy import Findings, Outcome, Search, Strategy, announce
from pstl_lightning.search.subspace.acceptance import AcceptanceTest
from pstl_lightning.search.subspace.adam import Adam
from pstl_lightning.search.subspace.layer_groups import MirroredNoise, Spans
from pstl_lightning.search.subspace.layer_selection import LastLayers, Selection
from pstl_lightning.search.subspace.parameterization import weights_at
from pstl_lightning.search.subspace.patch_filters import PatchFilters
from pstl_lightning.search.subspace.starts import Proposal, ScaledOutput, Start, first_proposal
from pstl_lightning.search.validation import validation_batches

_PATIENCE = 10
"""The generations in a row that may be turned down before the search stops."""
_USEFUL_COPIES, _LEAST_SHARE = 20, 0.25
"""Very few samples get fewer copies and steps. That halves the time, for a third of a point of accuracy."""
_LOGGED_SAMPLES = 2048
"""About the most training samples whose fitness is logged, where validation data decides."""


class Subspace(Strategy):
    """Solve for the taps and the head, or else step on the last layers, with forward passes only.

    With taps, or linear heads that move alone, it hands over to :class:`Readout`, which reads the data once
    and stops. Otherwise it follows slopes that mirrored noise measures, and validation
    data judges. The options from ``population`` to ``samples``, but for ``layers``, shape those steps.

    Example::

        ParameterSearch(Subspace(layers=1))

    The steps have four parts, which a subclass may swap: :meth:`starts`, :meth:`selector`, :meth:`estimator`
    and :attr:`acceptance`.

    Args:
        generations: How many generations the CLI runs. In your own Trainer, ``max_epochs`` decides.
        population: Candidates per layer and step, in mirrored pairs.
        steps: Steps per generation. Default: 16, or fewer with very few samples, or where candidates need
            whole forward passes.
        layers: How many of the last searched layers move. Default: two, or one if the other is very wide.
        directions: The most input directions that a layer moves along.
        rate: The size of a step, relative to the spread of a layer's outputs.
        pull: How strongly the weights are drawn back to where they started.
        samples: Augmented copies of the training data are cached until there are this many samples, or as
            few as a quarter of that if 20 copies hold fewer.
        rebuild: Let filters made from the target's patches replace those of a shallow network, if
            cross-validation favours them.
        copies: How many augmented copies are read for taps or a lone head. Default: enough for 700 samples,
            and at most 8.
    """

    checks_batches = True
    acceptance: type[AcceptanceTest] = AcceptanceTest
    """What decides whether the network takes a generation's weights."""

    def __init__(
        self,
        generations: int = 25,
        population: int = 16,
        steps: int | None = None,
        layers: int | None = None,
        directions: int = 300,
        rate: float = 0.02,
        pull: float = 0.5,
        samples: int = 7200,
        rebuild: bool = True,
        copies: int | None = None,
    ) -> None:
        require_at_least(1, generations=generations, steps=steps, layers=layers)
        require_at_least(1, directions=directions, samples=samples, copies=copies)
        require_at_least(2, population=population)
        require_at_least(0, rate=rate, pull=pull)
        self.generations, self.population, self.steps = generations, population, steps
        self.layers, self.directions, self.rate, self.pull = layers, directions, rate, pull
        self.samples, self.rebuild, self.copies = samples, rebuild, copies

    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> Search:
        """Begin or continue a search."""
        readout = Readout(self.copies)
        if state and "plan" in state:
            return _SubspaceSearch(self, problem, state)
        if state:
            return readout.start(problem, state)
        if self.layers in (None, 1) and has_taps(problem):
            try:
                return readout.start(problem)
            except Unsolvable as unsolvable:
                problem.note(f"The taps stay as they are, because {unsolvable.reason}.")
        problem.leave_out_unscored(problem.train, leading=True)
        selection = self.selector().select(problem, find_layers(problem, problem.train.first))
        proposal = first_proposal(self.starts(), problem, selection)
        if not proposal.weights and self._moves_heads_alone(problem, selection):
            with suppress(Unsolvable):
                return readout.solve_for(problem, output_layers(problem, selection.moving[-1]))
        course = _Course.make(problem, selection, proposal, self.samples)
        return _SubspaceSearch(self, problem, None, course)

    def _moves_heads_alone(self, problem: Problem, selection: Selection) -> bool:
        """Steps move the last layers to run, so of several heads they might miss some."""
        if selection.objection and not selection.traceable:
            return False
        if len(selection.moving) == 1:
            return True
        heads = {head.weight for head in output_layers(problem, selection.moving[-1])}
        chosen_by_user = problem.exhaustive or self.layers is not None
        return len(heads) > 1 and (
            not chosen_by_user or heads >= {layer.weight for layer in selection.moving}
        )

    def starts(self) -> list[Start]:
        """Return the starting points to try, in order. If none offers weights, the given ones serve."""
        return [PatchFilters()] if self.rebuild else []

    def selector(self) -> LastLayers:
        """Return what chooses the layers that move."""
        return LastLayers(self.layers)

    def estimator(self) -> MirroredNoise:
        """Return what estimates their slopes."""
        return MirroredNoise(self.population, self.steps, self.directions, self.rate, self.pull, self.samples)


@dataclass(frozen=True)
class _Course:
    """What the search moves, and from where. It holds tensors and primitives, for checkpoints."""

    moving: list[str]
    objection: str | None
    traceable: bool
    start: dict[str, Tensor]
    rebuilt: list[str]
    note: str | None
    share: float = 1.0
    """Of ``samples``, how many the augmented copies fill."""

    @classmethod
    def make(cls, problem: Problem, chosen: Selection, proposal: Proposal, samples: int) -> "_Course":
        start = proposal.weights or ScaledOutput().propose(problem, chosen).weights
        weights = problem.parameters.copies(names_of(chosen.moving)) | start
        moving = [layer.weight for layer in chosen.moving]
        share = min(max(_USEFUL_COPIES * problem.train.samples / samples, _LEAST_SHARE), 1.0)
        share = share if not chosen.objection and problem.data.is_augmented() else 1.0
        return cls(
            moving, chosen.objection, chosen.traceable, weights, proposal.rebuilt, proposal.note, share
        )


@dataclass(frozen=True)
class _Standing:
    """How the weights in the network compare, on the data that judges them."""

    given: float
    best: Tensor
    """Each sample's fitness under the best weights so far."""
    held: float
    training: float
    accepted: bool


class _SubspaceSearch(Search):
    """Each generation takes some steps and offers their running average to the acceptance test."""

    def __init__(
        self, options: Subspace, problem: Problem, state: dict[str, Any] | None, made: _Course | None = None
    ) -> None:
        self._options, self._problem = options, problem
        problem.leave_out_unscored(problem.train)
        layers = find_layers(problem, problem.train.first)
        course = _Course(**state["plan"]) if state else made
        assert course is not None
        sizes = {name: tensor.numel() for name, tensor in course.start.items()}
        announce(problem, "Subspace", sizes, course.rebuilt)
        self._idle: int = state.get("idle", 0) if state else 0
        self._course, self._layers = course, [layer for layer in layers if layer.weight in course.moving]
        self._selection = Selection(layers, self._layers, course.objection, course.traceable)
        self._validation, self._room = validation_batches(problem), problem.budget.left
        self._judged = (self._validation or problem.train).checksum
        self._spans: Spans = state["spans"] if state else {}
        self._fill_caches()
        if state:
            self._standing = _Standing(**state["standing"])
            if not math.isclose(state.get("judged", self._judged), self._judged, rel_tol=1e-6):
                self._standing = self._stand(self._standing.accepted)
            self._descents = {name: Adam(**descent) for name, descent in state["descents"].items()}
        else:
            self._standing = self._stand(accepted=False)
            moves = (pair for group in self._groups for pair in group.moves.items())
            self._descents = {name: Adam.at_rest(move.shape, problem.device) for name, move in moves}
        if course.objection:
            problem.say(
                f"Each candidate gets one number, which steers few values, because {course.objection}."
            )

    @property
    def finished(self) -> bool:
        return self._idle >= _PATIENCE

    def _fill_caches(self) -> None:
        problem, course = self._problem, self._course
        problem.budget.left = self._room
        names = names_of(self._layers)
        fitness = problem.fitness if course.objection else SampleFitness(problem).exact
        lenient = self._validation is not None and not course.objection
        self._test = self._options.acceptance(
            problem, fitness, self._validation or problem.train, names, lenient
        )
        self._training = ReplayCache(problem, problem.fitness, names)
        with problem.trying(course.start):
            self._groups = self._options.estimator().form(
                problem, self._selection, self._spans, self._training, course.share
            )

    def _logged(self) -> Iterator[Batch]:
        train = self._problem.train
        return islice(train, math.ceil(_LOGGED_SAMPLES * train.count / train.samples))

    def _stand(self, accepted: bool) -> _Standing:
        problem, values = self._problem, self._test.whole()
        held = given = float(values.mean())
        if accepted:
            with problem.trying(problem.parameters.originals):
                given = float(self._test.whole().mean())
        training = problem.mean_fitness(self._logged()) if self._validation else held
        return _Standing(given, values, held, training, accepted)

    def advance(self, generation: int) -> Outcome:
        problem, course, standing = self._problem, self._course, self._standing
        descents, proposal = dict(self._descents), dict[str, Tensor]()
        with problem.trying(course.start):
            for group in self._groups:
                with problem.trying(proposal):
                    descents |= group.descend(generation, descents, problem.ranks.is_first)
                proposal |= weights_at(
                    [*group.moves.values()], [descents[name].average for name in group.moves]
                )
            output = self._layers[-1].names if course.traceable else []
            if verdict := self._test.choose(proposal, output, standing.given, standing.best):
                proposal, values = verdict
                training = held = float(values.mean())
                if self._validation:
                    training = float(
                        self._training.per_candidate(self._logged(), lambda _: proposal, 1).mean()
                    )
                best = standing.best if standing.best.mean() < held else values
                standing = replace(standing, best=best, held=held, training=training, accepted=True)

        change = ""
        if verdict:
            problem.commit(course.start | proposal)
            rebuilt = course.rebuilt and not self._standing.accepted
            change = (
                f"{', '.join(course.rebuilt)}: rebuild" if rebuilt else f"{', '.join(course.moving)}: move"
            )
        self._descents, self._standing, self._idle = descents, standing, 0 if verdict else self._idle + 1
        candidates = sum(group.steps * group.candidates for group in self._groups)
        fitness = standing.training
        if self._validation and not self._validation.first.validation:  # It is part of the training data.
            share = self._validation.samples / (self._validation.samples + problem.train.samples)
            fitness += share * (standing.held - fitness)
        return Outcome(fitness, change, candidates, standing.held if self._validation else None)

    def refresh(self) -> None:
        self._fill_caches()
        self._standing = self._stand(self._standing.accepted)

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": dict(vars(self._course)),
            "spans": self._spans,
            "idle": self._idle,
            "judged": self._judged,
            "standing": dict(vars(self._standing)),
            "descents": {name: dict(vars(descent)) for name, descent in self._descents.items()},
        }

    def findings(self) -> Findings:
        course, accepted = self._course, self._standing.accepted
        notes = [f"Each candidate got one number, because {course.objection}."] if course.objection else []
        if not accepted:
            data = "validation" if self._validation else "training"
            notes.append(
                f"No proposal had a better {data} fitness than the given weights, so they were kept."
            )
        elif course.note:
            notes.append(course.note)
        return Findings(
            "per candidate" if course.objection else "per sample", course.rebuilt * accepted, notes
        )
