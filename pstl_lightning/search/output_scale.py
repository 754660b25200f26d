"""Scaling the output layer first.

A confidently wrong network scores worse than a uniform guess, so a mutation that kills a layer would win.
Scaling removes that prize and leaves a classifier's decisions as they were.
"""

import numpy as np
from torch import Tensor

from pstl_lightning.readout.calibration import best_factor
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.cache import ReplayCache
from pstl_lightning.search.strategy import beats

FACTORS = tuple(sorted(np.geomspace(0.02, 2, 30).tolist(), key=lambda factor: abs(np.log(factor))))
"""Outward from 1, so that of equally good factors the gentlest wins."""


def scaled(problem: Problem, layer: Layer, factor: float) -> dict[str, Tensor]:
    """Return a layer's parameters times ``factor``."""
    return {name: problem.parameters[name] * factor for name in layer.names}


def best_scale(problem: Problem, layer: Layer) -> tuple[float, float]:
    """Return the best factor for a layer, 1 unless another clearly wins, and the training fitness with it."""
    factors = [1.0, *FACTORS]
    with problem.budget.lent():
        replays = ReplayCache(problem, problem.fitness, layer.names)
        values = replays.per_candidate(
            problem.train, lambda at: scaled(problem, layer, factors[at]), len(factors)
        )
    return best_factor(factors, values.cpu().double().mean(1).tolist(), beats)
