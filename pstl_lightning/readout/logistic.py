"""Logistic regression, and the same penalised fit under any other loss that has slopes.

All the folds and the fit to every sample are one problem for L-BFGS, so that they share each product.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.readout.fits import Fit, Method
from pstl_lightning.readout.ridge import Spectrum
from pstl_lightning.readout.targets import Classes, Labels, Loss, Targets

FOLDS, ITERATIONS = 5, 25
_BIAS_PENALTY = 0.1
"""As a share of the weights' penalty. It keeps the bias of a class that a fold lacks finite."""
_MOST_DAMPING, _DAMPING_PER_PENALTY = 0.2, 20
"""What is added to the curvature along each axis, so that the faintest axes do not take the longest steps."""


def logistic_path(
    spectrum: Spectrum, targets: Targets, loss: Loss, constant: Tensor, penalties: Iterable[float]
) -> Iterator[Fit]:
    """Yield the fit at each penalty, each starting from the one before, and the first from ``constant``.

    A fit minimises the samples' summed ``loss``, plus half the penalty times its squared weights.
    """
    objective = _Objective(spectrum, targets, loss, constant)
    method: Method = "logistic" if isinstance(loss, Classes | Labels) else "direct"
    coefficients = objective.start
    samples = torch.arange(len(objective.folds))
    for penalty in penalties:
        coefficients = objective.minimised(coefficients, penalty)
        outputs = objective.outputs(coefficients)[:, 0]
        whole = coefficients[:, FOLDS]
        weight = spectrum.weights(whole[:-1])
        bias = constant + whole[-1] * spectrum.intercept
        yield Fit(method, weight, bias, outputs[FOLDS].clone(), outputs[objective.folds, samples])


class _Objective:
    """Coefficients are (principal axes and then the bias, fits, outputs). The last fit uses every sample."""

    def __init__(self, spectrum: Spectrum, targets: Targets, loss: Loss, constant: Tensor) -> None:
        samples = len(targets.values)
        self._loss = loss
        self._constant = constant
        self._copies = len(spectrum.groups) // samples
        self.inputs = F.pad(spectrum.coordinates(), (0, 1), value=float(spectrum.intercept))
        self.folds = _folds(spectrum.groups[:samples], targets.strata())
        self._used = (self.folds != torch.arange(FOLDS + 1)[:, None])[:, None, :, None]
        variances = F.pad(spectrum.values / self._copies, (0, 1), value=samples)
        self._curvatures = variances[:, None, None] * targets.curvature()
        self._stiffness = targets.stiffness()
        self._decay = F.pad(torch.ones_like(spectrum.values), (0, 1), value=_BIAS_PENALTY)[:, None, None]
        self.start = torch.zeros(self.inputs.shape[1], FOLDS + 1, len(constant))
        # The tolerances of L-BFGS are absolute, so the loss is brought to slopes of about 1.
        slopes = self._evaluate(self.start, 0)[1] * self._units(_MOST_DAMPING)
        self._size = float(slopes.square().mean()) or 1.0

    def outputs(self, coefficients: Tensor) -> Tensor:
        """Return (fits, copies, samples, outputs)."""
        outputs = (self.inputs @ coefficients.flatten(1)).view(self._copies, -1, *coefficients.shape[1:])
        return outputs.movedim(2, 0) + self._constant

    def minimised(self, start: Tensor, penalty: float) -> Tensor:
        units: Tensor = self._units(min(_MOST_DAMPING, _DAMPING_PER_PENALTY * penalty)) * self._size**0.5
        position = start / units

        def evaluate() -> Tensor:
            value, slopes = self._evaluate(position * units, penalty)
            position.grad = slopes * units / self._size
            return value / self._size

        optimizer = torch.optim.LBFGS(
            [position], max_iter=ITERATIONS, history_size=5, line_search_fn="strong_wolfe"
        )
        optimizer.step(evaluate)
        return position * units

    def _units(self, damping: float) -> Tensor:
        """Return the units in which the loss curves about as much along each coefficient."""
        return ((self._curvatures + damping) * self._stiffness).rsqrt()

    def _evaluate(self, coefficients: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
        # A sample outside a fit's folds gets the constant, so that its loss does not move.
        outputs = self.outputs(coefficients).where(self._used, self._constant)
        terms, slopes = self._loss.with_slopes(outputs.flatten(0, 1))
        slopes = slopes.view(outputs.shape).nan_to_num_(0, 0, 0).mul_(self._used / self._copies)
        by_row = slopes.movedim(0, 2).reshape(len(self.inputs), -1)
        pull = penalty * self._decay * self._stiffness * coefficients
        value = terms.sum(dtype=torch.float64) / self._copies + (pull * coefficients).sum() / 2
        # A step may overflow, and the line search can back away only from a finite value.
        return value.nan_to_num(1e30, 1e30), (self.inputs.T @ by_row).view(pull.shape) + pull


def _folds(groups: Tensor, strata: Tensor) -> Tensor:
    """Deal the groups to the folds in the order of their strata. Return each sample's fold."""
    numbers, groups = groups.unique(return_inverse=True)
    of_group = strata.new_zeros(len(numbers)).scatter_reduce(0, groups, strata, "amax", include_self=False)
    return (of_group.argsort(stable=True).argsort() % FOLDS)[groups]
