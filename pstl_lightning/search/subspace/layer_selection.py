"""What may move: the layers that a Subspace search steps on."""

from dataclasses import dataclass
from math import prod

from pstl_lightning.search.layers import MOST_LAYERS, Layer, names_of, too_many
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.recorder import Tracer
from pstl_lightning.search.sample_fitness import SampleFitness

FEW_DIRECTIONS = 32
"""One number per candidate cannot steer many coefficients."""
_WIDE_OUTPUTS, _MANY_COEFFICIENTS, _MOST_NOISE = 1024, 4096, 2**22
_DEEP = 10


@dataclass(frozen=True)
class Selection:
    """The searched layers in the order in which they run, those that move, and what the fitness allows."""

    layers: list[Layer]
    moving: list[Layer]
    objection: str | None
    """Why there is no credit per sample."""
    traceable: bool


class LastLayers:
    """Moves the last ``count`` searched layers, or else all that the user's patterns match.

    By default it moves two, or the last alone if the network is deep or the other layer is very wide.
    """

    def __init__(self, count: int | None = None) -> None:
        self.count = count

    def select(self, problem: Problem, layers: list[Layer]) -> Selection:
        """Choose among the searched ``layers``."""
        matrices = [layer for layer in layers if problem.parameters[layer.weight].ndim > 1]
        every = problem.exhaustive and self.count is None
        if every and len(layers) > MOST_LAYERS:
            raise too_many([layer.weight for layer in layers])
        moving = layers if every else (matrices or layers)[-(self.count or 2) :]
        if prod(moving[-1].output_shape) > _MOST_NOISE:
            objection: str | None = "noise on the last layer's many outputs would take too much memory"
        else:
            objection = SampleFitness(problem).objection(moving[-1])
        free = self.count is None and not every and len(moving) == 2
        deep = len(matrices) >= _DEEP and moving[-1].module is not None
        if free and (deep or _too_wide(moving[0], by_sample=not objection)):
            moving = moving[1:]
        trace = Tracer(problem, problem.fitness, names_of(moving))(problem.train.first)
        return Selection(layers, moving, objection, trace.obstacle is None)


def _too_wide(layer: Layer, by_sample: bool) -> bool:
    """The error of a slope grows with the number of values that one noise has to measure."""
    if layer.module is None:
        return False
    if by_sample:
        return prod(layer.output_shape[1:]) > _WIDE_OUTPUTS
    return len(layer.module.weight) * FEW_DIRECTIONS > _MANY_COEFFICIENTS
