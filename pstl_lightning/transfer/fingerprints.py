"""Digests by which a resume knows that it has the same data and weights."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset

from pstl_lightning.messages import tracked
from pstl_lightning.packages import defines
from pstl_lightning.search.randomness import reseed

_MOST_SAMPLES, _READ_TWICE = 5000, 32


def loaders_of(data: Any, hooks: tuple[str, ...]) -> dict[str, list[DataLoader[Any]]]:
    """Return the loaders behind each of these hooks that can be read twice."""
    reseed("fingerprint")
    return {hook: list(_loaders(getattr(data, hook)())) for hook in hooks if defines(data, hook)}


def sample_digests(samples: Any, every: bool) -> list[str]:
    """Return a digest of each sample, or unless ``every`` of those that ``spread_digest`` takes."""

    def read(index: int) -> dict[str, bytes]:
        reseed("fingerprint", index)
        return dict(_leaves(samples[index]))

    spread = range(0, len(samples), _stride(len(samples)))
    # An augmentation with a generator of its own makes some parts differ at every reading.
    unsteady = {path for i in spread[:_READ_TWICE] for path, _ in read(i).items() ^ read(i).items()}
    return [
        digest([content for path, content in read(index).items() if path not in unsteady])
        for index in tracked(range(len(samples)) if every else spread, "Noting the data")
    ]


def spread_digest(data_sets: list[tuple[int, list[str]]]) -> str:
    """Return one digest of each data set's size and of 5,000 samples spread over it."""
    return digest([[size, *digests[:: _stride(len(digests))]] for size, digests in data_sets])


def _stride(size: int) -> int:
    return max(math.ceil(size / _MOST_SAMPLES), 1)


def digest(value: Any) -> str:
    """Return a digest of the tensors, arrays, pictures and primitives in ``value``."""
    found = hashlib.sha256()
    for _, content in _leaves(value):
        found.update(content)
    return found.hexdigest()


def _loaders(loaders: Any) -> Iterator[DataLoader[Any]]:
    """Streams are left unread: they may be endless, or not come again. Reading a loader could reseed it."""
    loaders = getattr(loaders, "flattened", loaders)  # A CombinedLoader.
    if isinstance(loaders, DataLoader):
        if hasattr(loaders.dataset, "__len__") and not isinstance(loaders.dataset, IterableDataset):
            yield loaders
    elif isinstance(loaders, list | tuple | Mapping):
        for part in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _loaders(part)
    elif isinstance(loaders, torch.Tensor):  # Part of a batch, in a list that serves as a loader.
        yield DataLoader([loaders])  # type: ignore[arg-type]


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, bytes]]:
    if isinstance(value, torch.Tensor):
        if not torch.nn.parameter.is_lazy(value):
            dense = (value.dequantize() if value.is_quantized else value).detach().to_dense()
            yield path, dense.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _leaves(value.tolist(), path)
    elif isinstance(value, np.ndarray | np.generic | Image):
        yield path, value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield path, repr(value).encode()
    elif isinstance(value, list | tuple | Mapping):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, f"{path}/{key}")
    elif path.count("/") < 4 and hasattr(value, "__dict__") and not isinstance(value, type):
        yield from _leaves(vars(value), path)
