"""The fitness of a data set as a function of the head's outputs. Each rank holds a share of the batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pstl_lightning.messages import tracked
from pstl_lightning.search.head import OfOutputs
from pstl_lightning.search.problem import Problem

_AT_ONCE = 2**19
"""How many output values are scored in one call."""


@dataclass
class HeadFitness:
    """It takes and returns tensors on the CPU, and every rank must make the same calls."""

    problem: Problem
    per_sample: bool
    """Whether a sample's value depends on its own outputs alone. If not, a batch's mean is what counts."""
    functions: list[tuple[slice, OfOutputs]] = field(default_factory=list)

    def score(self, outputs: Tensor) -> Tensor:
        """Return the fitness (candidates, samples) of outputs (candidates, samples, outputs)."""
        outputs = self.problem.ranks.same(outputs.to(self.problem.device))
        values = outputs.new_zeros(outputs.shape[:2])
        for rows, function in self.functions:
            own = outputs[:, rows]
            values[:, rows] = torch.cat(
                [function(part) for part in own.split(max(_AT_ONCE // own[0].numel(), 1))]
            )
        return self.problem.ranks.summed(values).cpu()

    def probe(self, outputs: Tensor, trials: Tensor) -> Tensor:
        """Return the fitness when each value of ``trials`` (trials, samples, outputs) replaces one output."""
        outputs, trials = outputs.to(self.problem.device), trials.to(self.problem.device)
        values, width = trials.new_zeros(trials.shape), outputs.shape[1]
        for rows, function in tracked(self.functions, "Trying outputs", shown=self.problem.ranks.is_first):
            base, own = outputs[rows], trials[:, rows]
            # One change serves all the samples if each has its own value.
            places = torch.arange(base.numel(), device=base.device).view(base.shape)
            places, count = (places[:1], width) if self.per_sample else (places, base.numel())
            found = []
            for part in torch.arange(len(own) * count, device=base.device).split(
                max(_AT_ONCE // base.numel(), 1)
            ):
                changed = places == (part % count)[:, None, None]
                found.append(function(own[part // count].where(changed, base)))
            scores = torch.cat(found).view(len(own), count, len(base))
            values[:, rows] = scores.transpose(1, 2) if self.per_sample else scores.sum(2).view(own.shape)
        return self.problem.ranks.summed(values).cpu()
