"""The contract between a search strategy and whatever runs it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.nn.parameter import is_lazy

from pstl_lightning.errors import listed
from pstl_lightning.networks.taps import is_tap
from pstl_lightning.readout import Evidence
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.bypass import Bypass
from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem

MARGIN = 1e-4
"""The relative gain that a candidate needs, so that rounding never picks a winner."""


def bar(best: float) -> float:
    """Return the fitness that a candidate has to be below to beat ``best``."""
    return best - MARGIN * abs(best) if math.isfinite(best) else math.inf


def beats(fitness: float, best: float) -> bool:
    """Tell whether a candidate wins. A non-finite fitness loses, and any finite one beats it."""
    return math.isfinite(fitness) and fitness < bar(best)


@dataclass(frozen=True)
class Outcome:
    """What one generation did."""

    fitness: float
    """The training fitness of the weights that the network now holds."""
    mutation: str
    """The winning change, in words; empty if the parent was kept."""
    candidates: int
    val_fitness: float | None = None
    metric: float | None = None
    """A ``DatasetMetric``'s value on cross-validated or validation outputs."""


@dataclass
class Findings:
    """What a search has to say about its result."""

    credit: str = "per candidate"
    rebuilt: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calibrated: bool = False
    """Whether cross-validation chose the scale of the outputs."""


@dataclass(frozen=True)
class HeadOutputs:
    """The training samples' cross-validated outputs at the ``head``, if the search has any."""

    head: Head
    bypass: Bypass
    evidence: Evidence | None = None
    replays: bool = False
    """Whether the search's ``epoch`` gives the head stored outputs, in place of running the network."""


def announce(
    problem: Problem, strategy: str, moving: Mapping[str, int], discarded: Sequence[str] = ()
) -> None:
    """Say what a search will move and what it leaves. ``moving`` counts the values under each name."""

    left = [p for name, p in problem.network.named_parameters() if name not in moving and not is_tap(name)]
    sizes = (tensor.numel() for tensor in left if not is_lazy(tensor))
    fate = (
        f"It discards the trained values of {listed(discarded, 8)}"
        if discarded
        else "It discards no trained layer"
    )
    problem.say(
        f"{strategy} moves {sum(moving.values()):,} values in {listed(moving, 8)}, and leaves "
        f"{sum(sizes):,} in {len(left)} other tensors. {fate}."
    )


class Strategy(ABC):
    """A way to search. It holds options only, so one strategy can start any number of searches.

    Example::

        class Jitter(Strategy):
            generations = 50

            def start(self, problem, state=None):
                return JitterSearch(problem)
    """

    generations: int
    checks_batches = False
    """Whether it sees to batches without a fitness itself. If not, they are left out before it starts."""
    yields_to_training = False
    """Whether in ``pstl`` any gain in validation replaces its weights, and not only one beyond noise."""

    @abstractmethod
    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> "Search":
        """Begin a search, or continue the one whose ``state_dict`` was ``state``."""


class Search(ABC):
    """A search under way. Between generations the network holds the weights to use if it stopped there."""

    @property
    def finished(self) -> bool:
        """Whether more generations would improve nothing. The fit then stops."""
        return False

    @abstractmethod
    def advance(self, generation: int) -> Outcome:
        """Run one generation, counted from 0. If it raises, the network and the state are as they were."""

    def head_outputs(self) -> HeadOutputs | None:
        """Return the head that the search has solved for, with the evidence for it."""
        return None

    def epoch(self, problem: Problem) -> Iterator[Batch]:
        """Yield the training batches for users' code to run on, with whatever makes that cheaper in force."""
        return iter(problem.train)

    def refresh(self) -> None:  # noqa: B027
        """Forget cached values: something other than this search changed the fitness or the weights."""

    def state_dict(self) -> dict[str, Any]:
        """Return what continuing needs, as tensors and primitives that later generations leave alone."""
        return {}

    def findings(self) -> Findings:
        """Describe the result so far."""
        return Findings()
