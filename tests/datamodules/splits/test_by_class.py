from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.datamodules.splits.by_class import split_by_class
from pstl_lightning.datamodules.splits.samples import ClassifiedSamples
from pstl_lightning.datamodules.splits.sizes import SplitSizes

LABELS = np.repeat([0, 1], 50)
TEST_SET = ClassifiedSamples("test", "samples", np.arange(100, 200), LABELS)


def draw(groups=None, barred=(), test=None, size=40, seed=0, labels=LABELS):
    every = np.arange(len(labels))
    pool = ClassifiedSamples("pool", "samples", every if groups is None else groups, labels)
    return split_by_class(
        SplitSizes("limited", size, None, 0.1), pool, test, every, np.isin(every, barred), seed
    )


def apart(parts):
    return all(parts) and not any(ours & theirs for ours, theirs in combinations(parts, 2))


@given(st.lists(st.integers(1, 40), min_size=2, max_size=8), st.integers(0, 99), st.data())
def test_any_classes_split_without_overlap_and_each_is_trained_on(counts, seed, data):
    labels = np.repeat(np.arange(len(counts) + 1), [*counts, 5])
    size = data.draw(st.integers(len(counts) + 2, len(labels) - 1))
    split = draw(size=size, seed=seed, labels=labels)
    assert sorted([*split.train, *split.val, *split.full_test]) == list(range(len(labels)))
    assert len(split.train) + len(split.val) == size
    assert len(split.val) and len(split.test) and set(split.test) <= set(split.full_test)
    assert set(labels[split.train]) == set(labels)


def test_duplicates_on_one_side_leave_the_split_as_it_was():
    plain, groups = draw(), np.arange(100)
    groups[plain.train[3]], groups[plain.full_test[3]] = plain.train[9], plain.full_test[9]
    assert all(map(np.array_equal, draw(groups), plain))


def test_one_duplicate_across_the_split_changes_one_training_sample_for_another_of_its_class():
    plain, groups = draw(), np.arange(100)
    groups[plain.full_test[5]] = next(sample for sample in plain.train[4:] if LABELS[sample] == 0)
    mended = draw(groups)
    assert np.array_equal(mended.val, plain.val) and (mended.train != plain.train).sum() == 1
    assert np.array_equal(LABELS[mended.train], LABELS[plain.train])


@pytest.mark.parametrize("part", ["train", "val"])
def test_a_spare_sample_of_its_class_replaces_a_barred_one(part):
    plain = draw(test=TEST_SET)
    barred = getattr(plain, part)[2]
    mended = draw(barred=[barred], test=TEST_SET)
    gone, new = (
        {*plain.train, *plain.val} - {*mended.train, *mended.val},
        {*mended.train, *mended.val} - {*plain.train, *plain.val},
    )
    assert gone == {barred} and LABELS[list(new)].tolist() == [LABELS[barred]]
    assert (mended.train != plain.train).sum() == (part == "train")


@given(st.integers(8, 60), st.integers(0, 99), st.integers(30, 80), st.booleans())
def test_any_groups_split_without_overlap_or_loss(count, seed, size, one_class_each):
    groups = np.random.default_rng(seed).integers(count, size=100) + 100 * LABELS * one_class_each
    train, val, test, held_out = draw(groups, size=size, seed=seed)
    assert apart([set(groups[part]) for part in (train, val, held_out)])
    assert sorted([*train, *val, *held_out]) == list(range(100)) and set(test) <= set(held_out)
    assert set(LABELS[train]) == {0, 1} and abs(len(train) + len(val) - size) <= 2 * np.bincount(groups).max()
