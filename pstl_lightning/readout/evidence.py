"""The cross-validated outputs, by sample, and how much they can tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.readout.targets import Classes, Numbers, Targets

_ENOUGH_SAMPLES = 10


@dataclass(frozen=True)
class Evidence:
    """Each training sample's outputs, from a fit that saw neither it nor its group."""

    ids: Sequence[object]
    """The data set's ``sample_ids``, or else the samples' indices in it."""
    groups: Tensor
    """(samples,): a number that is shared by those that were left out together."""
    outputs: Tensor
    """(samples, outputs)"""
    targets: Tensor
    """(samples, outputs): the ``values`` of the targets that the fit was given."""


def informative(targets: Targets, groups: Tensor) -> Tensor:
    """Mark the samples whose cross-validated outputs say anything about a fit. If too few do, mark none.

    Leaving out the only group of a class or label asks for an answer that no fit could give.
    """
    if isinstance(targets, Numbers):
        present = torch.ones(len(groups), 1, dtype=torch.bool)
    elif isinstance(targets, Classes):
        present = F.one_hot(targets.strata()).bool()
    else:
        present = targets.values * (targets.weights > 0) > 0.5
    of_group = torch.zeros(int(groups.max()) + 1, present.shape[1]).index_add_(0, groups, present.float())
    known_elsewhere = of_group.count_nonzero(0) > 1
    marked: Tensor = (present & known_elsewhere).any(1) | (~present.any(1) & known_elsewhere.any())
    return marked & (marked.sum() >= min(_ENOUGH_SAMPLES, len(marked) / 2))


def worse_beyond_noise(values: Tensor, others: Tensor, least: int = 2, sure: float = 1.3) -> bool:
    """Tell whether ``least`` or more samples show, pair by pair, that ``values`` are higher.

    The mean gap must be ``sure`` standard errors.
    """
    gaps = (values - others).cpu().double()
    return len(gaps) >= least and bool(gaps.mean() > sure * gaps.std() / math.sqrt(len(gaps)))
