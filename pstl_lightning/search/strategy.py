"""The contract between a search strategy and whatever runs it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from pstl_lightning.errors import InputError
from pstl_lightning.search.problem import Problem

MARGIN = 1e-4
"""The relative gain that a candidate needs, so that rounding never picks a winner."""


def bar(best: float) -> float:
    """Return the fitness that a candidate has to be below to beat ``best``."""
    return best - MARGIN * abs(best) if math.isfinite(best) else math.inf


def beats(fitness: float, best: float) -> bool:
    """Tell whether a candidate wins. A non-finite fitness loses, and any finite one beats it."""
    return math.isfinite(fitness) and fitness < bar(best)


def require_at_least(least: float, **options: float | None) -> None:
    """Refuse an option that is given and below ``least``."""
    for name, value in options.items():
        if value is not None and not value >= least:
            raise InputError(f"{name} is {value}. Make it {least} or more.")


@dataclass(frozen=True)
class Outcome:
    """What one generation did."""

    fitness: float
    """The training fitness of the weights that the network now holds."""
    mutation: str
    """The winning change, in words; empty if the parent was kept."""
    candidates: int
    val_fitness: float | None = None


@dataclass
class Findings:
    """What a search has to say about its result."""

    credit: str = "per candidate"
    rebuilt: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Strategy(ABC):
    """A way to search. It holds options only, so one strategy can start any number of searches."""

    generations: int

    @abstractmethod
    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> "Search":
        """Begin a search, or continue the one whose ``state_dict`` was ``state``."""


class Search(ABC):
    """A search under way. Between generations the network holds the weights to use if it stopped there."""

    @abstractmethod
    def advance(self, generation: int) -> Outcome:
        """Run one generation, counted from 0. If it raises, the network and the state are as they were."""

    def refresh(self) -> None:  # noqa: B027
        """Forget cached values: something other than this search changed the fitness or the weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return what continuing needs, as tensors and primitives that later generations leave alone."""
        return {}

    def findings(self) -> Findings:
        """Describe the result so far."""
        return Findings()
