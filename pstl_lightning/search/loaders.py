"""A user's DataLoader as the search needs it: the same samples, in the same order, every time."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from pstl_lightning.search.randomness import borrowed_streams, generator, reseed

_MOST_REPEATS = 3
"""How many times the data a weighted sampler may stand for."""
_RUN = 32


def fixed_order(loader: Any, seed: int, whole: bool) -> Sequence[Any] | None:
    """Return the samples that a DataLoader's sampler stands for, or its batches; None for other loaders.

    If shuffled data is to be read ``whole``, sequences of like length come together, to save on padding.
    """
    if not isinstance(loader, data.DataLoader) or type(loader).__iter__ is not data.DataLoader.__iter__:
        return None
    sampler: Any = loader.batch_sampler if _has_own_batches(loader) else loader.sampler
    if isinstance(loader.dataset, data.IterableDataset) or not isinstance(sampler, Sized):
        return None
    order: Tensor
    if isinstance(sampler, data.WeightedRandomSampler) and sampler.replacement:
        # One draw would miss a third of the samples. Each comes in proportion to its weight instead.
        shares = sampler.weights / sampler.weights[sampler.weights > 0].min()
        shares = shares * min(_MOST_REPEATS * len(shares) / float(shares.sum()), 1)
        order = torch.repeat_interleave(shares.round().long().maximum(shares > 0))
    elif isinstance(sampler, data.DistributedSampler) and len(sampler.dataset) == len(loader.dataset):  # type: ignore[arg-type]
        order = torch.arange(len(sampler.dataset))  # type: ignore[arg-type]
        if not sampler.shuffle:
            return range(len(order))
    elif type(sampler) is data.RandomSampler and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        order = torch.arange(len(sampler))
    else:
        with borrowed_streams(torch.device("cpu")):
            reseed(seed, "order")
            return list(sampler)  # type: ignore[call-overload, no-any-return]
    shuffled = order[torch.randperm(len(order), generator=generator(seed, "order"))].tolist()
    if not whole or loader.drop_last or loader.collate_fn is data.default_collate:
        return shuffled
    with borrowed_streams(torch.device("cpu")):
        reseed(seed, "lengths")
        if len({_length(loader.dataset[index]) for index in shuffled[:8]}) == 1:
            return shuffled
        shuffled.sort(key=lambda index: _length(loader.dataset[index]))
    # The runs come in random order, so that any stretch of the data is still a fair sample.
    runs = len(shuffled) // _RUN
    starts = [*torch.randperm(runs, generator=generator(seed, "runs")).tolist(), runs]
    return [index for run in starts for index in shuffled[run * _RUN : (run + 1) * _RUN]]


def _length(sample: Any) -> int:
    """Return the summed length of a sample's texts and sequences. A row of labels adds the same to all."""
    if isinstance(sample, str) or (
        isinstance(sample, list) and sample and isinstance(sample[0], int | float)
    ):
        return len(sample)
    if isinstance(sample, Mapping | list | tuple):
        return sum(map(_length, sample.values() if isinstance(sample, Mapping) else sample))
    return len(sample) if getattr(sample, "ndim", 0) in (1, 2) else 0


def whole_loader(loader: Any, order: Sequence[Any] | None, copy: int) -> Any:
    """Return a loader of one augmented copy, in ``order`` if there is one."""
    if isinstance(loader, data.DataLoader) and hasattr(loader.dataset, "set_epoch"):
        loader.dataset.set_epoch(copy)
    if order is None:
        return loader
    if _has_own_batches(loader):
        return data.DataLoader(loader.dataset, batch_sampler=order, collate_fn=loader.collate_fn)
    kept = {"collate_fn": loader.collate_fn, "drop_last": loader.drop_last}
    return data.DataLoader(loader.dataset, loader.batch_size, sampler=order, **kept)


def _has_own_batches(loader: data.DataLoader[Any]) -> bool:
    return loader.batch_size is None and loader.batch_sampler is not None
