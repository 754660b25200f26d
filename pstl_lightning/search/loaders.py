"""A user's DataLoader as the search needs it."""

from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from pstl_lightning.search.randomness import generator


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
