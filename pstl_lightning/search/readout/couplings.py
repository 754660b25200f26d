"""What else a fitness depends on, beside the outputs of the head that is being solved for."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem

_ROUNDING = 1e-3


def heads_interact(problem: Problem, heads: Sequence[Head]) -> bool:
    """Tell whether one head's best outputs can depend on another's, as a variance's do on its mean's."""
    if len(heads) < 2:
        return False
    start = _fitness_at(problem, heads, raised=[])
    apart = sum(_fitness_at(problem, heads, raised=[head]) - start for head in heads)
    together = _fitness_at(problem, heads, raised=heads) - start
    return _agreed(problem, abs(together - apart) > _ROUNDING * abs(start))


def penalty_on(problem: Problem, heads: Sequence[Head], weights: Mapping[str, Tensor]) -> float:
    """Return what new ``weights`` add to the fitness while the outputs stay, as under weight decay."""
    before = _fitness_at(problem, heads, raised=[])
    with problem.trying(weights):
        added = _fitness_at(problem, heads, raised=[]) - before
    return added if _agreed(problem, math.isfinite(added) and abs(added) > _ROUNDING * abs(before)) else 0.0


def _fitness_at(problem: Problem, heads: Sequence[Head], raised: Sequence[Head]) -> float:
    """Have each head give fixed, positive outputs: higher ones if it is ``raised``."""
    with ExitStack() as stack:
        for head in heads:
            outputs = torch.linspace(0.5, 1, head.outputs, device=problem.device)
            stack.enter_context(head.giving(3 * outputs if head in raised else outputs))
        return float(problem.fitness_of_few(problem.train.first).float().mean())


def _agreed(problem: Problem, answer: bool) -> bool:
    return problem.ranks.collect(answer)[0]
