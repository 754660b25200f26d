"""The fitness of fixed data as a function of a few parameters, with everything before them cached."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pstl_lightning.search.batches import STEP_SAMPLES, Batch, grouped
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.replay.recorder import Tracer
from pstl_lightning.search.replay.trace import Diverged, Trace


def constant_bytes(problem: Problem, tensors: Iterable[Tensor]) -> int:
    """Return the memory that tensors take, not counting the network's own."""
    own = {id(tensor) for tensor in (*problem.network.parameters(), *problem.network.buffers())}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if id(tensor) not in own)


class ReplayCache:
    """Scores one set of batches. Between calls, only the parameters in ``names`` may differ."""

    def __init__(self, problem: Problem, fitness: Fitness, names: Iterable[str]) -> None:
        self._problem, self._fitness = problem, fitness
        self._tracer = Tracer(problem, fitness, names)
        self._traces: dict[int, Trace] = {}

    def _score(self, batch: Batch, trace: Trace | None) -> Tensor:
        try:
            if trace is not None:
                return trace.replay(trace.calls, {}, [trace.result])[trace.result]
        except Diverged:
            pass
        return self._fitness(batch)

    def _trace(self, batch: Batch) -> Trace | None:
        if batch.index in self._traces or self._tracer.failed or not self._problem.incremental:
            return self._traces.get(batch.index)
        trace = self._tracer(batch)
        if trace.obstacle is not None:
            return None
        if self._problem.budget.take(constant_bytes(self._problem, trace.leaves.values())):
            self._traces[batch.index] = trace
        return trace

    def per_candidate(
        self, batches: Iterable[Batch], candidate: Callable[[int], dict[str, Tensor]], count: int
    ) -> Tensor:
        """Return the fitness under each candidate's weights: (count, samples). The ranks share the work."""
        ranks = self._problem.ranks
        mine = range(count)[ranks.share(count)]
        # Weights are swapped once for a run of batches, whose traces are at hand meanwhile.
        columns = [self._score_group(group, map(candidate, mine)) for group in grouped(batches, STEP_SAMPLES)]
        return ranks.gather(torch.cat(columns, 1), count)

    def _score_group(self, group: list[Batch], candidates: Iterable[dict[str, Tensor]]) -> Tensor:
        """Return the fitness of a run of batches: (candidates, samples)."""
        rows = [torch.zeros(0, sum(batch.size for batch in group), device=self._problem.device)]
        traces: list[Trace | None] | None = None
        for weights in candidates:
            with self._problem.trying(weights):
                # Tracing runs the fitness, which may count what it tries, as a budget of episodes does.
                # Under a candidate it tries nothing more, so a resume that traces anew spends nothing more.
                if traces is None:
                    traces = [self._trace(batch) for batch in group]
                values = map(self._score, group, traces)
                rows.append(torch.cat(list(map(by_sample, values, group))).to(rows[0])[None])
        return torch.cat(rows)


def by_sample(value: Tensor, batch: Batch) -> Tensor:
    """Return a value for each sample, repeating a batch's one number."""
    return value.float() if value.shape == (batch.size,) else value.float().mean().expand(batch.size)
