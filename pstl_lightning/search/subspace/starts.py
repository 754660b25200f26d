"""Where a search starts: from the given weights, or from ones that are quickly seen to be better."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from pstl_lightning.search.output_scale import best_scale, scaled
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.subspace.layer_selection import Selection


@dataclass(frozen=True)
class Proposal:
    """Weights to start from, which are empty if there are none to offer, and the evidence in words."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    note: str | None = None
    rebuilt: list[str] = field(default_factory=list)
    """The layers whose trained weights are discarded."""


class Start(ABC):
    """A starting point. Subspace asks each of its own in turn, until one offers weights."""

    @abstractmethod
    def propose(self, problem: Problem, selection: Selection) -> Proposal:
        """Return the weights to start from, leaving the network as it is."""


def first_proposal(starts: list[Start], problem: Problem, selection: Selection) -> Proposal:
    """Return the first proposal that has weights, or else the last."""
    proposal = Proposal()
    for start in starts:
        if (proposal := start.propose(problem, selection)).weights:
            break
    return proposal


class ScaledOutput(Start):
    """The given weights, with the output layer times the best of 30 factors."""

    def propose(self, problem: Problem, selection: Selection) -> Proposal:
        last = selection.moving[-1]
        return Proposal(scaled(problem, last, best_scale(problem, last)[0]) if selection.traceable else {})
