"""Digests by which a resume knows that it has the same data and weights."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.utils.data import DataLoader, IterableDataset

from pstl_lightning.contracts import data_hooks
from pstl_lightning.messages import tracked
from pstl_lightning.packages import defines
from pstl_lightning.search.randomness import reseed

_MOST_SAMPLES, _READ_TWICE = 5000, 32


def data_fingerprint(data: Any, hooks: tuple[str, ...]) -> str:
    """Return the DataModule's own, or else a digest of the samples behind these loader ``hooks``."""
    if (own := data_hooks(data).fingerprint()) is not None:
        return own
    reseed("fingerprint")
    loaders = [getattr(data, hook)() for hook in hooks if defines(data, hook)]
    return digest([_sampled(samples) for samples in _data_sets(loaders)])


def digest(value: Any) -> str:
    """Return a digest of the tensors, arrays, pictures and primitives in ``value``."""
    found = hashlib.sha256()
    for _, content in _leaves(value):
        found.update(content)
    return found.hexdigest()


def _data_sets(loaders: Any) -> Iterator[Any]:
    """Streams are left unread: they may be endless, or not come again. Reading a loader could reseed it."""
    loaders = getattr(loaders, "flattened", loaders)  # A CombinedLoader.
    if isinstance(loaders, DataLoader):
        if hasattr(loaders.dataset, "__len__") and not isinstance(loaders.dataset, IterableDataset):
            yield loaders.dataset
    elif isinstance(loaders, list | tuple | Mapping):
        for part in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _data_sets(part)
    elif isinstance(loaders, torch.Tensor):  # Part of a batch, in a list that serves as a loader.
        yield [loaders]


def _sampled(samples: Any) -> list[Any]:
    def read(index: int) -> dict[str, bytes]:
        reseed("fingerprint", index)
        return dict(_leaves(samples[index]))

    indices = range(0, len(samples), max(-(-len(samples) // _MOST_SAMPLES), 1))
    # An augmentation with a generator of its own makes some parts differ at every reading.
    unsteady = {path for i in indices[:_READ_TWICE] for path, _ in read(i).items() ^ read(i).items()}
    steady = (
        digest([content for path, content in read(index).items() if path not in unsteady])
        for index in tracked(indices, "Noting the data")
    )
    return [len(samples), *steady]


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
