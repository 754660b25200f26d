"""Which items of the data set the training samples are, and what the data set says about them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from pstl_lightning.errors import InputError


@dataclass(frozen=True)
class Origins:
    """A data set may have ``sample_groups`` and ``sample_ids``, each with an entry for every item."""

    items: list[Sequence[int]]
    """For each batch, the index of each of its samples in the data set. A repeated item has one index."""
    groups: Sequence[Any] | None
    ids: Sequence[Any] | None

    @classmethod
    def of(cls, loaders: Sequence[Any], orders: Sequence[Sequence[Any] | None]) -> "Origins | None":
        """Take the training loaders, each with its fixed order. Only one plain DataLoader can be followed."""
        groups = [_groups(getattr(loader, "dataset", None)) for loader in loaders]
        items = _batched(loaders[0], orders[0]) if len(loaders) == 1 else None
        if items is not None:
            first: dict[tuple[int, int], int] = {}
            items = [[first.setdefault(_root(loaders[0].dataset, at), at) for at in batch] for batch in items]
            return cls(items, groups[0], _per_item(loaders[0].dataset, "sample_ids"))
        if any(own is not None for own in groups):
            raise InputError(
                "The data set has sample_groups, but the search cannot tell which items a batch holds. "
                "Train on one plain DataLoader that makes the batches, or remove sample_groups."
            )
        return None


def _batched(loader: Any, order: Sequence[Any] | None) -> list[Sequence[int]] | None:
    if not order:
        return None
    if (size := loader.batch_size) is not None:
        order = [order[start : start + size] for start in range(0, len(order), size)]
    try:
        return [[int(index) for index in batch] for batch in order]
    except (TypeError, ValueError):  # The items are batches already, or have other keys than numbers.
        return None


def _root(dataset: Any, index: int) -> tuple[int, int]:
    """Return which data set an item comes from in the end, and its index there."""
    if isinstance(dataset, data.Subset):
        return _root(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, data.ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _root(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return id(dataset), index


def _groups(dataset: Any) -> Sequence[Any] | None:
    """Return None too if every item is a group of its own."""
    groups = _per_item(dataset, "sample_groups")
    return groups if groups is not None and len(set(groups)) < len(groups) else None


def _per_item(dataset: Any, name: str) -> Sequence[Any] | None:
    """Return an attribute of the data set, or of those that it was cut or joined from."""
    if (values := getattr(dataset, name, None)) is not None:
        if len(values) != len(dataset):
            raise InputError(
                f"{name} has {len(values)} entries, and its data set {len(dataset)} items. Give one for each."
            )
        # A tensor would count as equal to itself alone.
        return [value.item() if hasattr(value, "item") else value for value in values]
    if isinstance(dataset, data.Subset):
        values = _per_item(dataset.dataset, name)
        return None if values is None else [values[index] for index in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        parts = [_per_item(part, name) for part in dataset.datasets]
        if any(part is not None for part in parts):
            filled = zip(parts, dataset.datasets, strict=True)
            return [value for part, own in filled for value in part or [None] * len(own)]  # type: ignore[arg-type]
    return None
