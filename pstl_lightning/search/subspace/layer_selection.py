"""What Subspace decides at its first look: which layers move, from where, and how credit is given."""

from dataclasses import dataclass
from math import prod

from torch import Tensor

from pstl_lightning.search.layers import Layer
from pstl_lightning.search.output_scale import best_scale, scaled
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.recorder import Tracer
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.patch_filters import Proposal, propose

FEW_DIRECTIONS = 32
"""One number per candidate cannot steer many coefficients."""
_WIDE_OUTPUTS, _MANY_COEFFICIENTS, _MOST_NOISE = 1024, 4096, 2**22


@dataclass(frozen=True)
class Plan:
    """It holds tensors and primitives only, since it goes into checkpoints."""

    moving: list[str]
    objection: str | None
    """Why there is no credit per sample."""
    traceable: bool
    start: dict[str, Tensor]
    """The weights that the coefficients move away from."""
    rebuilt: list[str]
    note: str | None

    @classmethod
    def make(cls, problem: Problem, layers: list[Layer], count: int | None, rebuild: bool) -> "Plan":
        """Plan to move the last ``count`` of ``layers``, or the last two unless the first is too wide."""
        matrices = [layer for layer in layers if problem.parameters[layer.weight].ndim > 1]
        moving, samples = (matrices or layers)[-(count or 2) :], SampleFitness(problem)
        if prod(moving[-1].output_shape) > _MOST_NOISE:
            objection: str | None = "noise on the last layer's many outputs would take too much memory"
        else:
            objection = samples.objection(moving[-1])
        if count is None and len(moving) == 2 and _too_wide(moving[0], by_sample=not objection):
            moving = moving[1:]
        names = [name for layer in moving for name in layer.names]
        traceable = Tracer(problem, problem.fitness, names)(problem.train.first).obstacle is None

        proposal = Proposal()
        dense = [layer for layer in moving if problem.parameters[layer.weight].ndim == 2]
        if rebuild and dense and traceable and not objection:
            proposal = propose(problem, samples, layers, dense)
        start = problem.weights(names) | proposal.weights
        if traceable and not proposal.weights:
            start |= scaled(problem, moving[-1], best_scale(problem, moving[-1])[0])
        rebuilt = [layer.weight for layer in layers if layer.weight in proposal.weights]
        return cls([layer.weight for layer in moving], objection, traceable, start, rebuilt, proposal.note)


def _too_wide(layer: Layer, by_sample: bool) -> bool:
    """The error of a slope grows with the number of values that one noise has to measure."""
    if layer.module is None:
        return False
    if by_sample:
        return prod(layer.output_shape[1:]) > _WIDE_OUTPUTS
    return len(layer.module.weight) * FEW_DIRECTIONS > _MANY_COEFFICIENTS
