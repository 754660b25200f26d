"""The order in which a search reads a user's DataLoader."""

import numpy as np
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from pstl_lightning.search.loaders import fixed_order, whole_loader


def test_shuffled_texts_are_read_once_each_with_little_padding():
    texts = [("x" * length, 0) for length in np.random.default_rng(0).integers(1, 100, 330)]
    loader = DataLoader(texts, 16, shuffle=True, collate_fn=lambda rows: [len(text) for text, _ in rows])
    order = fixed_order(loader, 0, whole=True)
    padded = sum(len(batch) * max(batch) for batch in whole_loader(loader, order, 0))
    assert sorted(order) == list(range(330))
    assert padded < 1.1 * sum(len(text) for text, _ in texts)


def test_a_weighted_sampler_stands_for_every_sample_in_proportion():
    loader = DataLoader(range(5), sampler=WeightedRandomSampler([0.1, 0.1, 0.1, 0.3, 0], 5))
    assert torch.tensor(fixed_order(loader, 0, whole=True)).bincount(minlength=5).tolist() == [1, 1, 1, 3, 0]
