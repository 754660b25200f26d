"""The data that candidates are scored on: the same batches every time, kept while memory allows."""

import ctypes
import platform
from abc import ABC
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from pstl_lightning.search.randomness import generator

Loader = Callable[[int], Iterable[Any]]
"""Yields one copy of the data as batches on the network's device. The same copy gives the same batches."""
STEP_SAMPLES = 256
"""How many samples are worked on at a time."""


class _Frozen(ABC):  # noqa: B024
    """Any frozen dataclass. ``apply_to_collection`` would give up after its first field."""

    @classmethod
    def __subclasshook__(cls, kind: Any) -> bool:
        return is_dataclass(kind) and bool(kind.__dataclass_params__.frozen)  # type: ignore[union-attr]


def map_tensors(function: Callable[[Tensor], Any], data: Any) -> Any:
    """Return a batch of the same form with ``function`` applied to each tensor."""

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item)
        changed = copy(item)
        for field in fields(item):
            object.__setattr__(changed, field.name, map_tensors(function, getattr(item, field.name)))
        return changed

    return apply_to_collection(data, (Tensor, _Frozen), visit)


def tensors_in(data: Any) -> list[Tensor]:
    """Return a batch's dense tensors."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, data)
    return [tensor for tensor in found if tensor.layout == torch.strided]


def release_freed_memory() -> None:
    """Small cached tensors pin the freed activations around them, which glibc then keeps without reusing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Budget:
    """The bytes that a search's caches may still take."""

    def __init__(self, size: int) -> None:
        self.left = size

    def take(self, size: int) -> bool:
        """Reserve ``size`` bytes if they are free."""
        fits = size <= self.left
        self.left -= size * fits
        return fits

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Give back what is taken inside, for a cache that ends there."""
        left = self.left
        try:
            yield
        finally:
            self.left = left


@dataclass(frozen=True)
class Batch:
    """One batch, with its place in the data and its number of samples."""

    data: Any
    index: int
    size: int
    copy: int = 0

    @classmethod
    def of(cls, data: Any, index: int, copy: int = 0) -> "Batch":
        """Take the number of samples from the first tensor, as Lightning's logging does."""
        size = next((len(tensor) for tensor in tensors_in(data) if tensor.ndim), 1)
        return cls(data, index, size, copy)

    def head(self, size: int) -> "Batch":
        """Return the first samples. Not every fitness accepts the result."""
        data = map_tensors(lambda t: t[:size] if t.ndim and len(t) == self.size else t, self.data)
        return Batch.of(data, self.index, self.copy)


class Batches:
    """One copy of the data. Batches are kept until the budget is spent; the rest stream from the loader."""

    def __init__(self, loader: Loader, budget: Budget, copy: int = 0) -> None:
        self._loader, self._copy = loader, copy
        self.kept: list[Batch] = []
        self.samples = self.count = 0
        self.checksum = 0.0
        """Equal for equal data in any order, within rounding."""
        for data in loader(copy):
            batch, tensors = Batch.of(data, self.count, copy), tensors_in(data)
            if len(self.kept) == self.count and budget.take(
                sum(t.numel() * t.element_size() for t in tensors)
            ):
                self.kept.append(batch)
            self.samples += batch.size
            self.count += 1
            self.checksum += sum(float(t.float().nan_to_num(0, 0, 0).cos().sum()) for t in tensors)

    def __iter__(self) -> Iterator[Batch]:
        yield from self.kept
        if len(self.kept) < self.count:
            for index, data in islice(enumerate(self._loader(self._copy)), len(self.kept), None):
                yield Batch.of(data, index, self._copy)

    @property
    def first(self) -> Batch:
        """The first batch."""
        return next(iter(self))


def grouped(batches: Iterable[Batch], samples: int) -> Iterator[list[Batch]]:
    """Yield runs of batches with at least ``samples`` samples each, and then the rest."""
    group: list[Batch] = []
    for batch in batches:
        group.append(batch)
        if sum(member.size for member in group) >= samples:
            yield group
            group = []
    if group:
        yield group


def whole_loader(loader: Any, seed: int, copy: int) -> Any:
    """Return a loader of every sample once, in an order that is the same on all ranks and for all copies.

    A loader with a sampler of its own kind, which may weight or select samples, is used as it is.
    """
    if not isinstance(loader, DataLoader):
        return loader
    dataset: Any = loader.dataset
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(copy)
    sampler = loader.sampler
    if isinstance(sampler, DistributedSampler):
        size, shuffled = len(sampler.dataset), sampler.shuffle  # type: ignore[arg-type]
    elif type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement):
        size, shuffled = len(sampler), type(sampler) is RandomSampler
    else:
        return loader
    custom_batches = loader.batch_size is None and loader.batch_sampler is not None
    if size != len(dataset) or custom_batches or type(loader).__iter__ is not DataLoader.__iter__:
        return loader
    order = torch.randperm(size, generator=generator(seed, "order")).tolist() if shuffled else range(size)
    return DataLoader(
        dataset, loader.batch_size, sampler=order, collate_fn=loader.collate_fn, drop_last=loader.drop_last
    )
