"""What each sample's outputs should be, and the loss that says how far off they are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

_UNSEEN_COUNT = 0.1
"""How many samples a class or label that never occurs is taken to have, which keeps its logit finite."""


class Loss(ABC):
    """The loss of some fixed samples, for outputs of the shape (candidates, samples, outputs)."""

    has_slopes = True
    """False if :meth:`with_slopes` costs too much to descend by."""

    @abstractmethod
    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the terms whose sum is each candidate's loss: (candidates, terms)."""

    @abstractmethod
    def with_slopes(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms, and the slope of their sum along each output."""

    def totals(self, outputs: Tensor) -> Tensor:
        """Return each candidate's loss, which is infinite in place of NaN."""
        return self(outputs).sum(1, dtype=torch.float64).nan_to_num(torch.inf, torch.inf)

    def when_shifted(self, outputs: Tensor, shifts: Tensor, trials: Tensor) -> Tensor:
        """Return the loss of ``outputs + shifts`` when each of ``trials`` alone replaces its shift.

        ``trials`` and the result are (trials, outputs). Only values of the same output can be compared.
        """
        each = torch.eye(len(shifts), dtype=torch.bool)
        tried = trials[:, None].where(each, shifts).flatten(0, 1)
        parts = tried.split(max(2**22 // outputs.numel(), 1))
        return torch.cat([self.totals(outputs + part[:, None]) for part in parts]).view(trials.shape)


@dataclass(frozen=True)
class Targets(Loss):
    """The samples' labels, with the usual loss for their kind. Both tensors are (samples, outputs)."""

    values: Tensor
    weights: Tensor
    """How much each value counts in the loss. A missing one has 0."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the targets of several batches, end to end."""
        values = torch.cat([part.values for part in parts])
        return replace(parts[0], values=values, weights=torch.cat([part.weights for part in parts]))

    def on_cpu(self) -> Self:
        """Return them in single precision on the CPU, where a readout works."""
        return replace(self, values=self.values.float().cpu(), weights=self.weights.float().cpu())

    def of_samples(self, kept: Tensor) -> Self:
        return replace(self, values=self.values[kept], weights=self.weights[kept])

    @property
    def labelled(self) -> Tensor:
        """(samples,): which samples count in the loss at all."""
        return (self.weights > 0).any(1)

    @abstractmethod
    def constant(self) -> Tensor:
        """Return the best answer that ignores the sample: (outputs,)."""

    @abstractmethod
    def responses(self) -> Tensor:
        """Return what least squares should aim at: (samples, outputs)."""

    @abstractmethod
    def stiffness(self) -> Tensor:
        """Return, for each output, the size of the loss that a penalty on its weights is measured in."""

    @abstractmethod
    def curvature(self) -> Tensor:
        """Return roughly how much a sample's loss curves along each output, in units of the stiffness."""

    def strata(self) -> Tensor:
        """Return a value for each sample, by which folds are made alike."""
        return self.values.argmax(1)


@dataclass(frozen=True)
class Classes(Targets):
    """One class a sample, under cross-entropy. A row of ``values`` holds the classes' probabilities."""

    @classmethod
    def of(cls, labels: Tensor, count: int, class_weights: Tensor | None = None) -> "Classes":
        """Take each sample's class as a number below ``count``."""
        values = F.one_hot(labels.long(), count).float()
        weights = values.new_ones(count) if class_weights is None else class_weights.to(values)
        return cls(values, weights[labels.long()][:, None].expand_as(values))

    @cached_property
    def _shares(self) -> Tensor:
        return self.values * self.weights

    def __call__(self, outputs: Tensor) -> Tensor:
        return -(outputs.log_softmax(2) * self._shares).sum(2)

    def with_slopes(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        logs = outputs.log_softmax(2)
        terms = -(logs * self._shares).sum(2)
        return terms, logs.exp_().mul_(self._shares.sum(1, keepdim=True)).sub_(self._shares)

    def constant(self) -> Tensor:
        logs = (self._shares.sum(0) / self.stiffness()).clamp_min(_UNSEEN_COUNT).log()
        return logs - logs.max()

    def responses(self) -> Tensor:
        return (self._shares - self._shares.mean(1, keepdim=True)) / self.stiffness()

    def stiffness(self) -> Tensor:
        return self._shares.sum(1).mean().expand(self.values.shape[1])

    def curvature(self) -> Tensor:
        count = self.values.shape[1]
        return torch.full((count,), 1 / count)


@dataclass(frozen=True)
class _Separate(Targets):
    """Targets whose loss is a sum over the outputs."""

    @abstractmethod
    def _errors(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _slopes(self, outputs: Tensor) -> Tensor: ...

    def __call__(self, outputs: Tensor) -> Tensor:
        return (self._errors(outputs) * self.weights).sum(2)

    def with_slopes(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return self(outputs), self._slopes(outputs) * self.weights

    def when_shifted(self, outputs: Tensor, shifts: Tensor, trials: Tensor) -> Tensor:
        return (self._errors(outputs + trials[:, None]) * self.weights).sum(1, dtype=torch.float64)


@dataclass(frozen=True)
class Labels(_Separate):
    """Any number of labels a sample, under binary cross-entropy. ``values`` lie from 0 to 1."""

    def _errors(self, outputs: Tensor) -> Tensor:
        return F.softplus(outputs) - outputs * self.values

    def _slopes(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() - self.values

    def constant(self) -> Tensor:
        counts = self.weights / self.stiffness()
        present = (counts * self.values).sum(0).clamp_min(_UNSEEN_COUNT)
        absent = (counts * (1 - self.values)).sum(0).clamp_min(_UNSEEN_COUNT)
        return (present / absent).log()

    def responses(self) -> Tensor:
        pulls = (2 * self.values - 1) * self.weights / self.stiffness()
        # Each label has about the same variance then, so that one scale turns all of them into logits.
        return (pulls - pulls.mean(0)) / (2 * self.curvature().sqrt()) + self.constant()

    def stiffness(self) -> Tensor:
        return self.weights.mean().expand(self.values.shape[1])

    def curvature(self) -> Tensor:
        share = self.constant().sigmoid()
        return (share * (1 - share)).clamp_min(0.02)


@dataclass(frozen=True)
class Numbers(_Separate):
    """A number for each output, under the squared error or else the ``absolute`` one."""

    absolute: bool = False

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | float = 1.0, absolute: bool = False) -> "Numbers":
        """Take values (samples, outputs) that are NaN where missing, and weights that broadcast to them."""
        return cls(values.nan_to_num(), ~values.isnan() * weights * torch.ones_like(values), absolute)

    def _errors(self, outputs: Tensor) -> Tensor:
        return (outputs - self.values).abs() if self.absolute else (outputs - self.values).square()

    def _slopes(self, outputs: Tensor) -> Tensor:
        return (outputs - self.values).sign() if self.absolute else 2 * (outputs - self.values)

    @property
    def _observed(self) -> Tensor:
        return self.values.where(self.weights > 0, torch.nan)

    @cached_property
    def spread(self) -> Tensor:
        """(outputs,): the mean distance from the median, which outliers sway less than a deviation."""
        spread = (self._observed - self._observed.nanmedian(0).values).abs().nanmean(0)
        return spread.where(spread > 0, 1)

    def constant(self) -> Tensor:
        if self.absolute:
            return self._observed.nanmedian(0).values.nan_to_num()
        return ((self.values * self.weights).sum(0) / self.weights.sum(0)).nan_to_num()

    def responses(self) -> Tensor:
        return self.values.where(self.weights > 0, self._observed.nanmean(0).nan_to_num())

    def sample_weights(self) -> Tensor | None:
        """Return how much each sample counts beside the others, with a mean of 1. None if all count alike."""
        weights = self.weights.where(self.weights > 0, torch.nan)
        relative = (weights / weights.nanmean(0)).nanmean(1).clamp_min(1e-3)
        return None if relative.max() < 1.1 * relative.min() else relative / relative.mean()

    def stiffness(self) -> Tensor:
        second_derivative = self.weights.mean(0) * (1 / self.spread if self.absolute else 2)
        return (second_derivative / self.curvature()).where(second_derivative > 0, 1)

    def curvature(self) -> Tensor:
        # That of a balanced label, so that the same penalties suit both.
        return torch.full((self.values.shape[1],), 0.25)

    def strata(self) -> Tensor:
        return self.values[:, 0]
