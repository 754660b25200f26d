"""A user's fitness as the readout's loss, with slopes from finite differences in the outputs."""

import torch
from torch import Tensor

from pstl_lightning.readout import Loss, Numbers, Targets
from pstl_lightning.search.readout.head_fitness import HeadFitness

_STEP = 0.02
"""In logits, or in the spread of a number."""
_MOST_VALUES, _MOST_RERUNS = 2**19, 200
"""What one trial of every output may cost, for the loss to be minimised directly: the output values that are
scored, and the runs of users' code where it cannot be traced. A descent takes about 1,500 trials."""


class ForeignLoss(Loss):
    """The fitness of the rows that ``kept`` marks, and that have ``targets``. The others' outputs are 0."""

    def __init__(self, fitness: HeadFitness, kept: Tensor, targets: Targets, traced: bool) -> None:
        self._fitness = fitness
        self._kept = kept
        blind = targets.constant().expand(1, *targets.values.shape)
        self._samples = fitness.score(placed(blind, kept))[0].isfinite()
        self._step = _STEP * (targets.spread if isinstance(targets, Numbers) else 1.0)
        reruns, values = fitness.replacements()
        self.has_slopes = values <= _MOST_VALUES and (traced or reruns <= _MOST_RERUNS)

    def __call__(self, outputs: Tensor) -> Tensor:
        return self._fitness.score(placed(outputs, self._kept))[:, self._samples]

    def with_slopes(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        whole = placed(outputs, self._kept)
        trials = torch.cat([whole - self._step, whole + self._step])
        below, above = self._fitness.when_replaced(whole.repeat(2, 1, 1), trials).chunk(2)
        return self(outputs), (above - below)[:, self._kept] / (2 * self._step)


def placed(outputs: Tensor, kept: Tensor) -> Tensor:
    """Return the ``outputs`` (..., rows, outputs) of the ``kept`` rows, with zeros for the others."""
    whole = outputs.new_zeros(*outputs.shape[:-2], len(kept), outputs.shape[-1])
    whole[..., kept, :] = outputs
    return whole
