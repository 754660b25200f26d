"""Which training samples cross-validation must leave out together, since one would vouch for the other."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.errors import InputError
from pstl_lightning.linking import link
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator

Sizes = Iterable[tuple[int, int]]
"""Each batch's index and number of samples."""
_MOST_DISAGREEING = 0.5


def items_of(problem: Problem, sizes: Sizes) -> list[int] | None:
    """Return each sample's index in the data set, if that is known."""
    if (origins := problem.origins) is None:
        return None
    batches = [(origins.items[index], size) for index, size in sizes]
    if all(len(items) == size for items, size in batches):
        return [item for items, _ in batches for item in items]
    if origins.groups is not None:
        raise InputError(
            "The data set has sample_groups, but its batches do not have one row for each item. Put a tensor "
            "with a row for each item first in the batch, or remove sample_groups."
        )
    return None


def known_groups(problem: Problem, sizes: Sequence[tuple[int, int]]) -> Tensor:
    """Number the samples so that a sampler's repeats, and the members of a data set's group, share one."""
    items = items_of(problem, sizes)
    if items is None or problem.origins is None:
        return torch.arange(sum(size for _, size in sizes))
    groups = problem.origins.groups
    numbers: dict[Any, int] = {}
    keys = ((item,) if groups is None or _is_missing(groups[item]) else groups[item] for item in items)
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])


def find_duplicates(
    features: Tensor, targets: Tensor, sample_of_row: Tensor, kept: Tensor, samples: int, seed: int
) -> Tensor:
    """Return pairs (2, pairs) of samples whose ``kept`` rows have the same ``features``.

    Return none where inputs recur by their nature, as categories do, because new samples repeat them too.
    The signs are that there are few distinct ones, or that the same input mostly has another target.
    """

    def sketched(values: Tensor) -> Tensor:
        """Return four numbers a sample, in units of what rounding in another batch may change them by."""
        directions = torch.randn(values.shape[1], 4, generator=generator(seed, "repeats"))
        rows = (values @ directions).nan_to_num(0, 0, 0) * kept[:, None]
        sketches = rows.new_zeros(samples, 4).index_add_(0, sample_of_row, rows)
        return sketches / (1e-3 * sketches.std(0, correction=0)).clamp_min(1e-30)

    sketches = sketched(features)
    order = sketches[:, 0].argsort()
    sketches = sketches[order]
    alike = (sketches.diff(dim=0).abs() <= 1).all(1)
    # Samples that lie densely along a curve must not chain into one group.
    run_start = (torch.arange(samples) * ~F.pad(alike, (1, 0))).cummax(0).values
    alike &= ((sketches[:, 0] - sketches[run_start, 0]) / 4).floor().diff() == 0
    alike &= torch.isin(order[1:], sample_of_row[kept])
    pairs = torch.stack([order[:-1][alike], order[1:][alike]])
    first, second = sketched(targets)[pairs]
    are_few = (samples - pairs.shape[1]) ** 2 <= 2 * samples
    disagree = ((first - second).abs() > 10).any(1).float().mean() > _MOST_DISAGREEING
    return pairs[:, :0] if are_few or disagree else pairs


def joined(groups: Tensor, pairs: Tensor) -> Tensor:
    """Return the ``groups`` (samples,) once those of each pair of samples have become one."""
    if not pairs.numel():
        return groups
    return torch.from_numpy(link(len(groups), [groups.tolist()], pairs.T.numpy()))


def _is_missing(group: Any) -> bool:
    return group is None or bool(group != group)
