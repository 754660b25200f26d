"""A fitted readout, and the ranking of all that were tried."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Method = Literal["ridge", "logistic", "direct", "constant", "default"]
"""``direct`` minimises a loss other than cross-entropy itself. ``default`` is chosen by no evidence."""


@dataclass(frozen=True)
class Fit:
    """The outputs ``features @ weight + bias + trust * given outputs``."""

    method: Method
    weight: Tensor
    """(columns, outputs)"""
    bias: Tensor
    fitted: Tensor
    """The outputs for the unaugmented samples, as (samples, outputs)."""
    cross_validated: Tensor
    """The same, each from a fit that saw neither the sample nor its group."""
    trust: float = 0.0
    tapped: bool = False
    """Whether it reads more than the final blocks."""
    loss: float = torch.inf
    """That of the cross-validated outputs, summed over the samples."""

    def predict(self, values: Tensor, given: Tensor | None = None) -> Tensor:
        """Return the outputs for features (rows, columns). ``given`` is needed if the fit trusts them."""
        outputs = torch.addmm(self.bias, values.nan_to_num(0, 0, 0), self.weight)
        if not self.trust:
            return outputs
        assert given is not None
        return outputs + self.trust * given

    def of_columns(self, columns: slice) -> "Fit":
        """Return the same fit for a table of these columns alone. It must not read the others."""
        return replace(self, weight=self.weight[columns])

    def transformed(self, factor: float, shifts: Tensor) -> "Fit":
        """Return the fit whose outputs are ``factor`` times these, plus ``shifts``."""
        return replace(
            self,
            weight=self.weight * factor,
            bias=self.bias * factor + shifts,
            fitted=self.fitted * factor + shifts,
            cross_validated=self.cross_validated * factor + shifts,
            trust=self.trust * factor,
        )


@dataclass(frozen=True)
class Ranking:
    """All that was fitted."""

    fits: list[Fit]
    """By cross-validated loss, the best first and ``constant`` among them. With no evidence, ``default``."""
    constant: Fit
    """The best answer that ignores the sample. A trace of ``default`` breaks its ties."""
    default: Fit
    """On the final blocks: the nearest class mean, or else ridge regression with a usual penalty."""
    judges: Tensor
    """(samples,): those whose cross-validated outputs count in the losses."""
    candidates: int
    """How many sets of outputs were scored."""

    @property
    def best(self) -> Fit:
        return self.fits[0]
