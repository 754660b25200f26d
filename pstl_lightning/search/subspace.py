"""The adaptive search that the thesis leaves as future work."""

from typing import Any

from pstl_lightning.search.problem import Problem
from pstl_lightning.search.strategy import Search, Strategy, require_at_least
from pstl_lightning.search.subspace_search import SubspaceSearch


class Subspace(Strategy):
    """Move the last layers along the directions in which their inputs vary, guided by mirrored noise.

    It uses forward passes only, and never leaves weights that validate worse than those it was given.

    Args:
        generations: How many generations the CLI runs. In your own Trainer, ``max_epochs`` decides.
        population: Candidates per layer and step, in mirrored pairs.
        steps: Steps per generation. Default: 16, or fewer where candidates need whole forward passes.
        layers: How many of the last searched layers move. Default: two, or one if the other is very wide.
        directions: The most input directions that a layer moves along.
        rate: The size of a step, relative to the spread of a layer's outputs.
        pull: How strongly the weights are drawn back to where they started.
        samples: Augmented copies of the training data are cached until there are this many samples.
        rebuild: Let filters made from the target's patches replace those of a shallow network, if
            held-out evidence clearly favours them.
    """

    def __init__(
        self,
        generations: int = 25,
        population: int = 16,
        steps: int | None = None,
        layers: int | None = None,
        directions: int = 300,
        rate: float = 0.015,
        pull: float = 0.5,
        samples: int = 3600,
        rebuild: bool = True,
    ) -> None:
        require_at_least(
            1, generations=generations, steps=steps, layers=layers, directions=directions, samples=samples
        )
        require_at_least(2, population=population)
        require_at_least(0, rate=rate, pull=pull)
        self.generations, self.population, self.steps, self.layers = generations, population, steps, layers
        self.directions, self.rate, self.pull, self.samples, self.rebuild = (
            directions,
            rate,
            pull,
            samples,
            rebuild,
        )

    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> Search:
        """Begin or continue a search."""
        return SubspaceSearch(self, problem, state)
