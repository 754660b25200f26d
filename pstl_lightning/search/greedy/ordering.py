"""Regrouping the samples so that the hardest are scored first.

A few samples carry most of a loss. Once they are in, a losing candidate's partial sum has usually lost.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pstl_lightning.search.batches import Batch, map_tensors, tensors_in
from pstl_lightning.search.greedy.activation_cache import never_negative
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.recorder import record
from pstl_lightning.search.sample_fitness import SampleFitness


def hardest_first(problem: Problem, output: Layer) -> Tensor | None:
    """Return the training samples' order by fitness, if regrouping helps and changes no one's fitness."""
    batches, fitness = problem.train.kept, SampleFitness(problem)
    if not can_regroup(problem) or fitness.objection(output):
        return None
    trace = record(problem.fitness, batches[0], problem.parameters)
    if trace.obstacle is not None or not never_negative(trace):
        return None
    before, order = torch.cat([fitness.exact(batch) for batch in batches]).sort(descending=True, stable=True)
    try:
        after = torch.cat([fitness.exact(batch) for batch in regrouped(batches, order)])
    except Exception:  # users' code that needs its own batches can fail in any way
        return None
    return order if torch.allclose(after, before, rtol=1e-4, atol=1e-5 * float(before.mean())) else None


def can_regroup(problem: Problem) -> bool:
    """Tell whether candidates can be dropped, and the batches are at hand and differ only in their rows."""
    batches = problem.train.kept
    if not (problem.incremental and problem.device.type == "cpu" and 1 < len(batches) == problem.train.count):
        return False
    tensors = [(tensor, batch.size) for batch in batches for tensor in tensors_in(batch.data)]
    forms = {repr(map_tensors(lambda t: (t.shape[1:], t.dtype, t.layout), batch.data)) for batch in batches}
    return (
        len(forms) == 1
        and all(tensor.shape[:1] == (size,) for tensor, size in tensors)
        and 4 * sum(tensor.nbytes for tensor, _ in tensors) <= problem.budget.left
    )


def regrouped(batches: Sequence[Batch], order: Tensor) -> list[Batch]:
    """Return batches that hold the samples in ``order``. The first is small, since it sinks many."""
    columns = [torch.cat(column) for column in zip(*(tensors_in(b.data) for b in batches), strict=True)]
    size = max(batch.size for batch in batches)
    first = max(size // 4, 2)

    def filled(index: int, rows: Tensor) -> Batch:
        rest = iter(columns)
        return Batch(map_tensors(lambda _: next(rest)[rows], batches[0].data), index, len(rows))

    return [filled(*pair) for pair in enumerate([order[:first], *order[first:].split(size)]) if len(pair[1])]
