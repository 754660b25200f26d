"""Following a data set's metric from the result of another search, by shifting the head's outputs."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.readout.metric_shift import best_shift
from pstl_lightning.search.batches import Batch, Batches
from pstl_lightning.search.bypass import Bypass
from pstl_lightning.search.dataset_metric import DatasetMetric
from pstl_lightning.search.head import Head
from pstl_lightning.search.head_replay import HeadReplays, OfOutputs
from pstl_lightning.search.layers import find_layers
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.strategy import Findings, HeadOutputs, Outcome, Search


@dataclass(frozen=True)
class Objective:
    """A metric, and the function from a batch's data to its predictions and targets."""

    metric: DatasetMetric
    outputs: Callable[[Any], tuple[Tensor, Tensor]]


class MetricSearch(Search):
    """Lets another search work on the unshifted weights, and shifts the head's bias whenever they change."""

    def __init__(
        self,
        problem: Problem,
        start: Callable[[], Search],
        objective: Objective,
        shift: dict[str, Any] | None,
    ) -> None:
        self._problem, self._objective = problem, objective
        self.shift = shift or {"plain": {}, "shifted": {}, "before": None, "after": None}
        """The bias without and with the shift, and the metric's held-out value for each."""
        with problem.trying(self.shift["plain"]):
            self._inner = start()
        self._validation: Batches | None = None
        self._offsets: Tensor | None = None

    @property
    def finished(self) -> bool:
        return self._inner.finished

    def advance(self, generation: int) -> Outcome:
        self._problem.commit(self.shift["plain"])
        try:
            outcome = self._inner.advance(generation)
            if outcome.mutation or not generation:
                self.shift = self.shift | {"plain": {}, "shifted": {}}
                self.shift = self._follow()
        finally:
            self._problem.commit(self.shift["shifted"])
        shifted = bool(self.shift["shifted"]) and (outcome.mutation or not generation)
        mutation = "; ".join(filter(None, [outcome.mutation, "outputs: shift" if shifted else ""]))
        return replace(outcome, mutation=mutation, metric=self.shift["after"])

    def _follow(self) -> dict[str, Any]:
        problem, metric = self._problem, self._objective.metric
        solved = self._inner.head_outputs() or self._own_head()
        name = None if solved is None else _bias_to_shift(solved.head)
        if solved is None or name is None:
            problem.note(
                "The metric was not followed, since the search moves no final linear layer with a bias."
            )
            return self.shift
        if solved.evidence is None:
            self._validation = self._validation or problem.data.validation()
        batches = self._validation if solved.evidence is None and self._validation else problem.train
        predictions = _Predictions(problem, solved, self._objective, batches)
        self._offsets, before, after = best_shift(predictions.outputs, predictions.gains)
        if not math.isfinite(before):
            raise InputError("The metric is NaN on the held-out predictions. Give it samples of every class.")
        plain = problem.parameters.copies([name])
        shifted = (
            {name: problem.ranks.same(plain[name] + self._offsets.to(plain[name]))} if after > before else {}
        )
        sign = 1 if metric.maximize else -1
        return {
            "plain": plain if shifted else {},
            "shifted": shifted,
            "before": sign * before,
            "after": sign * after,
        }

    def _own_head(self) -> HeadOutputs | None:
        last = find_layers(self._problem, self._problem.train.first)[-1]
        if not isinstance(last.module, nn.Linear) or len(last.output_shape) != 2:
            return None
        head = Head(last.module, last.output_shape[1], last.weight, last.bias)
        return HeadOutputs(head, Bypass(self._problem, head))

    def head_outputs(self) -> HeadOutputs | None:
        return self._inner.head_outputs()

    def epoch(self, problem: Problem) -> Iterator[Batch]:
        solved = self._inner.head_outputs()
        for batch in self._inner.epoch(problem):
            # Such a search replays its own, unshifted outputs.
            if solved and solved.replays and self._offsets is not None:
                with solved.head.giving(self._offsets.to(problem.device), keep=1.0):
                    yield batch
            else:
                yield batch

    def refresh(self) -> None:
        with self._problem.trying(self.shift["plain"]):
            self._inner.refresh()

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def findings(self) -> Findings:
        findings, before, after = self._inner.findings(), self.shift["before"], self.shift["after"]
        if self.shift["shifted"]:
            findings.notes.append(f"Shifting the outputs took the metric from {before:.4g} to {after:.4g}.")
        elif before is not None:
            findings.notes.append(f"No shift of the outputs improved on the metric's {before:.4g}.")
        return findings


def _bias_to_shift(head: Head) -> str | None:
    """Taps that have moved may have scaled the head's own bias away. Idle ones should stay so."""
    if head.taps and not (head.bias and head.has_idle_taps):
        return f"{head.prefix}tap_bias"
    return head.bias


class _Predictions:
    """The predictions for some data under shifts of its outputs. Each rank holds a share of the batches."""

    def __init__(self, problem: Problem, solved: HeadOutputs, objective: Objective, batches: Batches) -> None:
        self._problem = problem
        self._objective = objective
        self._functions: dict[int, tuple[OfOutputs, Tensor]] = {}
        self._targets: dict[int, Tensor] = {}
        replays = HeadReplays(problem, solved.head, solved.bypass, self._predict)
        sizes = list(batches.sizes.values())
        known = solved.evidence.outputs.to(problem.device).split(sizes) if solved.evidence else ()
        for position, batch in enumerate(
            tracked(batches, "Predicting", batches.count, problem.ranks.is_first)
        ):
            if batch.index % problem.ranks.size != problem.ranks.rank:
                continue
            with solved.bypass.giving(batch, known[position]) if known else nullcontext():
                replay = replays.record(batch)
            outputs = replay.outputs[0].float().flatten(0, -2) if not known else known[position]
            if replays.traced is None:
                replay = replays.check(batch, replay, len(outputs))
            self._functions[batch.index] = replay.function, outputs
        self.outputs = self._joined({index: own for index, (_, own) in self._functions.items()}, 0)
        self._all_targets = self._joined(self._targets, 0)

    def _predict(self, batch: Batch) -> Tensor:
        with self._problem.sandbox.isolated(batch) as data:
            pair = self._objective.outputs(data)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError("DatasetMetric's outputs must return a batch's (predictions, targets).")
        self._targets[batch.index] = torch.as_tensor(pair[1])
        return torch.as_tensor(pair[0])

    def _joined(self, parts: dict[int, Tensor], axis: int) -> Tensor:
        shares = self._problem.ranks.collect({index: part.cpu() for index, part in parts.items()})
        every = {index: part for share in shares for index, part in share.items()}
        joined = torch.cat([every[index] for index in sorted(every)], axis)
        return joined.float() if joined.dtype in (torch.bfloat16, torch.float16) else joined

    def gains(self, shifts: Tensor, half: int | None = None) -> Tensor:
        """Return the metric, higher being better, under each of ``shifts``: on all samples, or on half."""
        shifts = shifts[:, None].to(self._problem.device)
        predictions = self._joined(
            {index: of(own + shifts) for index, (of, own) in self._functions.items()}, 1
        )
        rows, gain = slice(None) if half is None else slice(half, None, 2), self._objective.metric.gain
        return torch.tensor(
            [gain(own[rows], self._all_targets[rows]) for own in predictions], dtype=torch.float64
        )
