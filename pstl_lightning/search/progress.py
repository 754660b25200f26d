"""A search from its first generation to its last, across checkpoints."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pstl_lightning.errors import InputError
from pstl_lightning.readout import Evidence
from pstl_lightning.search.batches import map_tensors
from pstl_lightning.search.metric_search import MetricSearch, Objective
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.strategy import Outcome, Search, Strategy

FORMAT = 1


class Progress:
    """Runs a strategy's generations and keeps their record. It outlives the caches of any one fit."""

    def __init__(self, strategy: Strategy, seed: int) -> None:
        self._strategy = strategy
        self._settings = {"strategy": type(strategy).__name__, "seed": seed} | {
            name: value
            for name, value in vars(strategy).items()
            if name != "generations" and isinstance(value, int | float | str | None)
        }
        self.history: list[dict[str, Any]] = []
        self._saved: dict[str, Any] = {}
        self._live: tuple[Problem, Search] | None = None
        self._mark: float | None = None
        self.evidence: Evidence | None = None
        """It is about single samples, so it stays out of checkpoints."""

    def start(self, problem: Problem, metric: Objective | None = None) -> None:
        """Begin, or continue from the loaded state. A ``metric`` is followed after each generation."""
        # What the default leaves out may differ from when the checkpoint was made.
        if problem.exhaustive:
            self._check({"parameters": list(problem.parameters)}, self._saved)
        problem.notes = list(self._saved.get("notes", ()))
        saved = map_tensors(lambda tensor: tensor.to(problem.device), self._saved)
        problem.parameters.originals = saved.get("originals", {})
        with problem.scoring():
            if not self._strategy.checks_batches:
                problem.leave_out_unscored(problem.train)
            start = partial(self._strategy.start, problem, saved.get("search"))
            self._live = (
                problem,
                MetricSearch(problem, start, metric, saved.get("metric")) if metric else start(),
            )

    @property
    def search(self) -> Search:
        """The search under way."""
        assert self._live is not None
        return self._live[1]

    @property
    def finished(self) -> bool:
        """Whether the search under way, or the one that was loaded, has nothing left to do."""
        return self._live[1].finished if self._live else bool(self._saved.get("finished"))

    def advance(self, may_drift: bool = False) -> Outcome:
        """Run a generation.

        Args:
            may_drift: Whether the fitness can change between generations, as a loss with a schedule does.
                A few samples are then scored before and after each, and a change empties the caches.
        """
        assert self._live is not None
        problem, search = self._live
        with problem.scoring():
            if may_drift and self._mark is not None and _drifted(problem, self._mark):
                search.refresh()
            outcome = search.advance(len(self.history))
            entry = {name: value for name, value in asdict(outcome).items() if value is not None}
            self.history.append({"generation": len(self.history), **entry})
            solved = search.head_outputs()
            self.evidence = solved.evidence if solved else None
            self._mark = None
            self._mark = _sample_fitness(problem) if may_drift and not search.finished else None
        return outcome

    def stop(self) -> None:
        """Free the caches, keeping the state."""
        self._saved, self._live = map_tensors(Tensor.cpu, self.state_dict()), None

    def summary(self) -> dict[str, Any]:
        """Return what the search changed and what it has to say, as primitives."""
        if self._live is None:
            return dict(self._saved.get("summary", {}))
        problem, search = self._live
        changed = {
            name: float((problem.parameters[name].detach().to(first) - first).norm() / (first.norm() or 1))
            for name in problem.parameters
            if (first := problem.parameters.originals.get(name)) is not None
        }
        findings = search.findings()
        return {
            "candidates": sum(entry["candidates"] for entry in self.history),
            "changed": {name: change for name, change in changed.items() if change},
            **asdict(findings),
            "notes": [*problem.notes, *findings.notes],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and primitives."""
        if self._live is None:
            return self._saved
        problem, search = self._live
        return {
            "format": FORMAT,
            "settings": self._settings,
            "parameters": list(problem.parameters),
            "history": list(self.history),
            "mark": self._mark,
            "originals": dict(problem.parameters.originals),
            "search": search.state_dict(),
            "metric": search.shift if isinstance(search, MetricSearch) else None,
            "finished": search.finished,
            "notes": list(problem.notes),
            "summary": self.summary(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the state of an earlier search with the same settings."""
        if state.get("format") != FORMAT:
            raise InputError(
                f"The checkpoint's search has format {state.get('format')}, and this release reads {FORMAT}. "
                "Upgrade pstl_lightning."
            )
        self._check(self._settings, state["settings"])
        self._saved, self.history, self._mark = state, list(state["history"]), state["mark"]

    @staticmethod
    def _check(now: dict[str, Any], saved: dict[str, Any]) -> None:
        for name, value in now.items():
            if saved.get(name, value) != value:
                raise InputError(
                    f"The checkpoint's search has {name}={saved[name]!r}, and this one {value!r}. "
                    "Resume with the same settings, or load only its weights to start a new search."
                )


def _sample_fitness(problem: Problem) -> float:
    return float(problem.fitness_of_few(problem.train.first).cpu().double().mean())


def _drifted(problem: Problem, before: float) -> bool:
    """Rank 0 decides: a rank that refilled its caches alone would leave the others waiting."""
    now = _sample_fitness(problem)
    same = math.isclose(now, before, rel_tol=1e-6) or (math.isnan(now) and math.isnan(before))
    return not problem.ranks.same(torch.tensor(int(same), device=problem.device))
