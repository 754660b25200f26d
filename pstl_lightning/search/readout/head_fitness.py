"""The fitness of a data set as a function of the head's outputs. Each rank holds a share of the batches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.head_replay import OfOutputs

_AT_ONCE = 2**19
"""How many output values are scored in one call."""


@dataclass(frozen=True)
class Part:
    """One batch. The head gives it a row for each sample, or for each token."""

    samples: int
    rows: int
    terms: int
    """How many values its fitness is the mean of: one for each row, for each sample, or for the whole batch.

    Each depends on its own run of rows alone.
    """
    function: OfOutputs | None
    """It gives (candidates, terms). None on the ranks that do not hold the batch."""

    @property
    def sample_of_row(self) -> Tensor:
        return torch.arange(self.rows) * self.samples // max(self.rows, 1)

    def score(self, outputs: Tensor) -> Tensor:
        """Return each term's share of the samples' summed fitness: (candidates, terms)."""
        assert self.function is not None
        pieces = outputs.split(max(_AT_ONCE // outputs[0].numel(), 1))
        return torch.cat([self.function(piece).float() for piece in pieces]) * (self.samples / self.terms)

    def by_sample(self, shares: Tensor) -> Tensor:
        """Turn (candidates, terms) into (candidates, samples) with the same sum."""
        if self.terms <= self.samples:
            return shares.expand(-1, self.samples) * (self.terms / self.samples)
        sums = shares.new_zeros(len(shares), self.samples)
        return sums.index_add_(1, self.sample_of_row.to(shares.device), shares)


def is_separable(function: OfOutputs, terms: int, trial: Tensor, random: torch.Generator) -> bool:
    """Tell whether each term depends on its own rows alone or, if there is but one, is a sum over the rows.

    ``trial`` is any outputs, as (rows, outputs).
    """
    if len(trial) % terms:
        return False
    runs = terms if terms > 1 else len(trial)
    chosen = torch.randperm(runs, generator=random) % 2 == 0
    kept = chosen.repeat_interleave(len(trial) // runs)[:, None].to(trial.device)
    far = -3 * trial
    trials = torch.stack([trial, far, trial.where(kept, far), far.where(kept, trial)])
    of_trial, of_far, mixed, other = function(trials).cpu().double().nan_to_num(0, 0, 0)
    if terms > 1:
        return torch.allclose(mixed, of_trial.where(chosen, of_far), rtol=1e-4, atol=1e-7)
    return bool((of_trial + of_far - mixed - other).abs() <= 1e-3 * (of_trial.abs() + of_far.abs()))


class HeadFitness:
    """It takes and returns tensors on the CPU, and every rank must make the same calls."""

    def __init__(self, parts: list[Part], outputs: int, device: torch.device, ranks: Ranks) -> None:
        self.parts = parts
        self.outputs = outputs
        self.rows = sum(part.rows for part in parts)
        self._device = device
        self._ranks = ranks

    @property
    def sample_of_row(self) -> Tensor:
        starts = torch.tensor([0, *(part.samples for part in self.parts)]).cumsum(0)
        return torch.cat(
            [part.sample_of_row + start for part, start in zip(self.parts, starts, strict=False)]
        )

    def by_part(self, outputs: Tensor, axis: int = 1) -> list[Tensor]:
        """Split a tensor along its axis of rows."""
        return list(outputs.split([part.rows for part in self.parts], axis))

    def score(self, outputs: Tensor) -> Tensor:
        """Return the fitness (candidates, samples) of outputs (candidates, rows, outputs)."""
        outputs = self._ranks.same(outputs.to(self._device))
        values = [
            part.by_sample(part.score(own)) if part.function else outputs.new_zeros(len(own), part.samples)
            for part, own in zip(self.parts, self.by_part(outputs), strict=True)
        ]
        return self._ranks.summed(torch.cat(values, 1)).cpu()

    def when_replaced(self, outputs: Tensor, trials: Tensor) -> Tensor:
        """Return the fitness of a row's term when each value of ``trials`` alone replaces its output.

        ``trials`` and the result are (trials, rows, outputs). ``outputs`` may lack the first axis.
        """
        trials = self._ranks.same(trials.to(self._device))
        outputs = self._ranks.same(outputs.to(self._device)).expand_as(trials)
        values = [
            _when_replaced(part, base, own) if part.function else torch.zeros_like(own)
            for part, base, own in zip(self.parts, self.by_part(outputs), self.by_part(trials), strict=True)
        ]
        return self._ranks.summed(torch.cat(values, 1)).cpu()

    def replacements(self) -> tuple[int, int]:
        """Return what one trial of :meth:`when_replaced` costs: the batches scored, and their values."""
        rounds = [part.rows // part.terms * self.outputs for part in self.parts]
        values = sum(count * part.rows * self.outputs for count, part in zip(rounds, self.parts, strict=True))
        return sum(rounds), values


def _when_replaced(part: Part, outputs: Tensor, trials: Tensor) -> Tensor:
    # One round changes one value in every term.
    rounds = trials[0].numel() // part.terms
    round_of_value = torch.arange(rounds, device=trials.device).repeat(part.terms).view(trials[0].shape)
    found = []
    for steps in torch.arange(len(trials) * rounds, device=trials.device).split(
        _AT_ONCE // trials[0].numel() + 1
    ):
        changed = round_of_value == (steps % rounds)[:, None, None]
        found.append(part.score(trials[steps // rounds].where(changed, outputs[steps // rounds])))
    return torch.cat(found).view(len(trials), rounds, part.terms).mT.reshape(trials.shape)
