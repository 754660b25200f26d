"""The data that candidates are scored on: the same batches every time, kept while memory allows."""

import ctypes
import platform
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.messages import tracked

Loader = Callable[[int], Iterable[Any]]
"""Yields one copy of the data as batches on the network's device. The same copy gives the same batches."""
STEP_SAMPLES = 256
"""How many samples are worked on at a time."""


def map_tensors(function: Callable[[Tensor], Any], data: Any, within: tuple[int, ...] = ()) -> Any:
    """Return a batch of the same form with ``function`` applied to each tensor, even inside objects."""
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, str | int | float | None | nn.Module | type | ModuleType) or id(data) in within:
        return data
    parts: dict[Any, Any]
    if isinstance(data, list | tuple | Mapping):
        parts = dict(data.items() if isinstance(data, Mapping) else enumerate(data))
    else:
        slots = [name for kind in type(data).__mro__ for name in vars(kind).get("__slots__", ())]
        parts = {name: getattr(data, name) for name in slots if name[:2] != "__" and hasattr(data, name)}
        parts |= getattr(data, "__dict__", {})
    mapped = {key: map_tensors(function, part, (*within, id(data))) for key, part in parts.items()}
    if isinstance(data, tuple):
        return type(data)(*mapped.values()) if hasattr(data, "_fields") else tuple(mapped.values())
    is_container = isinstance(data, list | MutableMapping)
    if not is_container and all(mapped[key] is part for key, part in parts.items()):
        return data
    if not is_container and isinstance(data, Mapping):
        return mapped
    changed = copy(data)
    for key, part in mapped.items():
        if is_container:
            changed[key] = part
        else:
            object.__setattr__(changed, key, part)
    return changed


def tensors_in(data: Any) -> list[Tensor]:
    """Return a batch's dense tensors."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, data)
    return [tensor for tensor in found if tensor.layout == torch.strided]


def form_of(batch: "Batch") -> str:
    """Describe how a batch is put together, whatever its size."""
    parts = (
        batch.data
        if isinstance(batch.data, Mapping)
        else range(len(batch.data) if isinstance(batch.data, list | tuple) else 0)
    )
    return repr(
        [type(batch.data), list(parts), [(tensor.ndim, tensor.dtype) for tensor in tensors_in(batch.data)]]
    )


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
    validation: bool = False

    @classmethod
    def of(cls, data: Any, index: int, copy: int = 0, validation: bool = False) -> "Batch":
        """Take the number of samples from the first tensor, as Lightning's logging does."""
        size = next((len(tensor) for tensor in tensors_in(data) if tensor.ndim), None)
        return cls(data, index, _length(data) if size is None else size, copy, validation)

    def head(self, size: int) -> "Batch":
        """Return the first samples. Not every fitness accepts the result."""
        data = map_tensors(lambda t: t[:size] if t.ndim and len(t) == self.size else t, self.data)
        return replace(self, data=data, size=min(size, self.size) if tensors_in(data) else self.size)


def _length(data: Any) -> int:
    """Count the samples of a batch without tensors, such as lists of texts and labels."""
    first = (
        next(iter(data.values() if isinstance(data, Mapping) else data), None)
        if isinstance(data, list | tuple | Mapping)
        else data
    )
    if isinstance(first, list | tuple | Mapping):
        return _length(first)
    if getattr(first, "ndim", 0):
        return len(first)  # type: ignore[arg-type]
    return len(data) if isinstance(data, list | tuple) else 1


class Batches:
    """The unaugmented data. Batches are kept until the budget is spent; the rest stream from the loader."""

    def __init__(self, loader: Loader, budget: Budget, validation: bool = False, shown: bool = False) -> None:
        self._loader, self._validation = loader, validation
        self.kept: list[Batch] = []
        self.sizes: dict[int, int] = {}
        """The number of samples in each batch that counts, by its index."""
        self.checksum = 0.0
        """Equal for equal data in any order, within rounding."""
        for index, data in enumerate(tracked(loader(0), "Loading batches", shown=shown)):
            batch, tensors = Batch.of(data, index, 0, validation), tensors_in(data)
            if len(self.kept) == index and budget.take(sum(tensor.nbytes for tensor in tensors)):
                self.kept.append(batch)
            self.sizes[index] = batch.size
            self.checksum += sum(float(t.float().nan_to_num(0, 0, 0).cos().sum()) for t in tensors)
        self.leave_out(())

    def leave_out(self, indices: Collection[int]) -> None:
        """Skip some batches from now on."""
        self.sizes = {index: size for index, size in self.sizes.items() if index not in indices}
        self.kept = [batch for batch in self.kept if batch.index in self.sizes]
        self.samples, self.count = sum(self.sizes.values()), len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        yield from self.kept
        if len(self.kept) < self.count:
            streamed = set(list(self.sizes)[len(self.kept) :])
            for index, data in enumerate(self._loader(0)):
                if index in streamed:
                    yield Batch.of(data, index, 0, self._validation)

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
