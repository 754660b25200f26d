"""A batch's fitness, or any other result, as a function of the head's outputs, without running the rest."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pstl_lightning.errors import is_out_of_memory
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.bypass import Bypass
from pstl_lightning.search.head import Head, shaped_like
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.recorder import record
from pstl_lightning.search.replay.trace import Trace, run_call

OfOutputs = Callable[[Tensor], Tensor]
"""From outputs as (candidates, rows, outputs) to each candidate's result."""


@dataclass(frozen=True)
class Replay:
    """What one run of a batch showed."""

    value: Tensor
    """The result under the network's own weights."""
    outputs: list[Tensor]
    """What the head gave, each time that it ran."""
    function: OfOutputs
    traced: bool = False


class HeadReplays:
    """Replays traces of what follows the head if one has matched the real code, and else runs that code."""

    def __init__(
        self, problem: Problem, head: Head, bypass: Bypass, result: Callable[[Batch], Tensor]
    ) -> None:
        self._problem = problem
        self._head = head
        self._bypass = bypass
        self._result = result
        self.traced: bool | None = None if problem.incremental else False
        """Whether traces serve. None until one has been tried."""

    def record(self, batch: Batch) -> Replay:
        """Run a batch."""
        device = self._problem.device
        leaves = {"outputs": torch.zeros((), device=device), "keep": torch.ones((), device=device)}
        values: list[Tensor] = []

        def noted(batch: Batch) -> Tensor:
            values.append(self._result(batch))
            return values[0]

        with self._head.giving(*leaves.values()) as outputs:
            trace = record(noted, batch, leaves, idle=True)
        leaves["keep"].zero_()
        rerun = partial(self._rerun, batch, values[0])
        if self.traced is False or len(outputs) != 1 or trace.obstacle is not None or trace.branches:
            return Replay(values[0], outputs, rerun)
        return Replay(values[0], outputs, _replaying(trace, outputs[0]), traced=True)

    def check(self, batch: Batch, replay: Replay, rows: int) -> Replay:
        """Settle :attr:`traced` by one batch: part of the code may run where torch calls cannot be seen."""
        rerun = partial(self._rerun, batch, replay.value)
        trial = torch.rand(1, rows, self._head.outputs, generator=generator(self._problem.seed, "replay"))
        trial = (trial + 0.1).to(self._problem.device)
        self.traced = False
        if replay.traced:
            with suppress(RuntimeError):
                self.traced = agree(replay.function(trial), rerun(trial))
        return replay if self.traced else Replay(replay.value, replay.outputs, rerun)

    def _rerun(self, batch: Batch, like: Tensor, candidates: Tensor) -> Tensor:
        def one(outputs: Tensor) -> Tensor:
            with self._bypass.giving(batch, outputs):
                return self._result(batch)

        return _one_by_one(one, candidates, like)


def agree(one: Tensor, other: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Tell whether two ways to the same result differ by the rounding of ``dtype`` alone."""
    rounding = max(1e-3, 2 * torch.finfo(dtype).eps)
    return one.float().allclose(other.float(), rtol=rounding, atol=1e-6, equal_nan=True)


def _replaying(trace: Trace, output: Tensor) -> OfOutputs:
    calls = trace.before([trace.result])
    slot = trace.parameters["outputs"]
    known = {at: trace.leaves[at] for call in calls for at in call.inputs if at in trace.leaves}
    like = torch.zeros(trace.shapes[trace.result], device=output.device)

    def one(outputs: Tensor) -> Tensor:
        shaped = shaped_like(outputs, output)
        assert shaped is not None
        tensors = known | {slot: shaped}
        for call in calls:
            run_call(call, tensors)
        return tensors[trace.result]

    def each(candidates: Tensor) -> Tensor:
        if len(candidates) > 1:
            # Not every call has a batched form, and torch warns of those that it loops over.
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                return torch.vmap(one)(candidates)
        return _one_by_one(one, candidates, like)

    return each


def _one_by_one(function: Callable[[Tensor], Tensor], candidates: Tensor, like: Tensor) -> Tensor:
    """Give NaN for outputs that the code refuses, as a distribution refuses a negative scale."""
    results = []
    for outputs in candidates:
        try:
            results.append(function(outputs))
        except (ValueError, RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            results.append(torch.full_like(like, torch.nan, dtype=torch.float32))
    return torch.stack(results)
