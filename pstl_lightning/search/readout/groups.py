"""Which training samples cross-validation must leave out together, since one would vouch for the other."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.errors import InputError
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator

Sizes = Iterable[tuple[int, int]]
"""Each batch's index and number of samples."""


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


def with_duplicates(
    groups: Tensor, features: Tensor, sample_of_row: Tensor, kept: Tensor, seed: int
) -> Tensor:
    """Join the ``groups`` (samples,) of samples that have the same ``features`` in their ``kept`` rows."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    directions = torch.randn(features.shape[1], 4, generator=generator(seed, "repeats"))
    rows = (features @ directions).nan_to_num(0, 0, 0) * kept[:, None]
    sketches = rows.new_zeros(len(groups), 4).index_add_(0, sample_of_row, rows)
    order = sketches[:, 0].argsort()
    # Equal samples in other batches differ by rounding.
    sketches = sketches[order] / (1e-3 * sketches.std(0, correction=0)).clamp_min(1e-30)
    alike = (sketches.diff(dim=0).abs() <= 1).all(1)
    # Samples that lie densely along a curve must not chain into one group.
    run_start = (torch.arange(len(order)) * ~F.pad(alike, (1, 0))).cummax(0).values
    alike &= ((sketches[:, 0] - sketches[run_start, 0]) / 4).floor().diff() == 0
    if not alike.any():
        return groups
    pairs = groups[order[:-1][alike]].numpy(), groups[order[1:][alike]].numpy()
    graph = coo_array(([1] * int(alike.sum()), pairs), shape=(len(groups), len(groups)))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()[groups]


def _is_missing(group: Any) -> bool:
    return group is None or bool(group != group)
