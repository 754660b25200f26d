"""A stored run draws its split again, so a seed gives what it gave in release 0.2.0, which drew these."""

import numpy as np
import pytest

from pstl_lightning.datamodules.splits.by_class import split_by_class
from pstl_lightning.datamodules.splits.by_group import split_by_group
from pstl_lightning.datamodules.splits.samples import ClassifiedSamples, Samples
from pstl_lightning.datamodules.splits.sizes import SplitSizes

EVERY = np.arange(24)
SIZES = SplitSizes("limited", 12, 3, 0.25)


@pytest.mark.parametrize(
    ("group_size", "expected"),
    [
        (1, [[12, 1, 5, 4, 6, 11, 22, 15, 2], [9, 19, 23], [3, 13, 17]]),
        (2, [[12, 13, 5, 4, 6, 11, 7, 15, 10, 14], [22, 23], [1, 2, 3]]),
    ],
)
def test_by_class(group_size, expected):
    pool = ClassifiedSamples("pool", "samples", EVERY // group_size, EVERY % 3)
    train, val, test, _ = split_by_class(SIZES, pool, None, EVERY, EVERY < 0, seed=7)
    assert [train.tolist(), val.tolist(), test.tolist()] == expected


@pytest.mark.parametrize(
    ("group_size", "expected"),
    [
        (1, [[15, 4, 18, 3, 14, 12, 10, 0, 19], [17, 8, 7], [1, 22, 13]]),
        (2, [[8, 9, 12, 13, 20, 21, 0, 1], [2, 3], [6, 7, 16]]),
    ],
)
def test_by_group(group_size, expected):
    train, val, test, _ = split_by_group(SIZES, Samples("pool", "samples", EVERY // group_size), seed=7)
    assert [train.tolist(), val.tolist(), test.tolist()] == expected
