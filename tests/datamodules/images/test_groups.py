"""Copies and groups stay on one side of every split."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import seed_everything

from pstl_lightning.datamodules import ArrayDataModule, ImageFolderDataModule
from pstl_lightning.datamodules.images.sets import ArrayPictures, ImageSet
from pstl_lightning.datamodules.images.splits import SplitPlan
from pstl_lightning.errors import InputError
from tests.image_samples import files_of, save_pictures, scenes, stripes

SCENES = scenes(40)
ORIGINALS = {f"{'ab'[n % 2]}/s{n}_full.png": picture for n, picture in enumerate(SCENES)}
COPIES = {f"{'ab'[n % 2]}/s{n}_small.jpg": picture.resize((48, 48)) for n, picture in enumerate(SCENES)}
IMAGES, LABELS = stripes((50, 50))
POOL = ImageSet("pool", ArrayPictures(IMAGES, "pool"), LABELS, ("a", "b"))


def subjects(data):
    return [{name.partition("_")[0] for name in part} for part in files_of(data)]


def apart(parts):
    return all(parts) and not any(ours & theirs for ours, theirs in combinations(parts, 2))


def draw(groups=None, barred=(), test=None, size=40, seed=0):
    groups, every = np.arange(100) if groups is None else groups, np.arange(100)
    return SplitPlan("enough", size, None, 0.1).draw(POOL, test, every, seed, groups, np.isin(every, barred))


@pytest.mark.parametrize("seed", range(3))
def test_copies_in_one_folder_share_a_role_and_none_is_lost(tmp_path, seed):
    seed_everything(seed)
    data = ImageFolderDataModule(save_pictures(tmp_path, ORIGINALS | COPIES))
    assert apart(subjects(data))
    assert [len(part) for part in files_of(data)] == [58, 6, 16]


def test_a_copy_of_a_test_image_is_not_learnt_from(tmp_path):
    save_pictures(tmp_path / "train", ORIGINALS)
    save_pictures(tmp_path / "test", dict(list(COPIES.items())[:10]))
    train, val, test = subjects(ImageFolderDataModule(tmp_path))
    assert (train | val, test) == ({f"s{n}" for n in range(10, 40)}, {f"s{n}" for n in range(10)})


def test_a_source_does_not_learn_from_copies_of_what_its_target_holds_out(tmp_path):
    source = ImageFolderDataModule(save_pictures(tmp_path / "source", ORIGINALS))
    target = ImageFolderDataModule(save_pictures(tmp_path / "target", COPIES))
    target.pair_with(source)
    (train, val, _), (_, target_val, target_test) = subjects(source), subjects(target)
    assert len(train | val) >= 25 and not (train | val) & (target_val | target_test)


def test_weights_are_not_tested_on_a_copy_that_was_added_after_training(tmp_path):
    trained = ImageFolderDataModule(save_pictures(tmp_path, ORIGINALS))
    state, before = trained.state_dict(), subjects(trained)
    later = ImageFolderDataModule(save_pictures(tmp_path, COPIES))
    later.load_state_dict(state)
    assert subjects(later) == before and len(files_of(later)[2]) == 16


def test_copies_on_one_side_leave_the_split_as_it_was():
    plain, groups = draw(), np.arange(100)
    groups[plain.train[3]], groups[plain.full_test[3]] = plain.train[9], plain.full_test[9]
    assert all(map(np.array_equal, draw(groups), plain))


def test_one_copy_across_the_split_changes_one_training_image_for_another_of_its_class():
    plain, groups = draw(), np.arange(100)
    groups[plain.full_test[5]] = next(image for image in plain.train[4:] if LABELS[image] == 0)
    mended = draw(groups)
    assert np.array_equal(mended.val, plain.val) and (mended.train != plain.train).sum() == 1
    assert np.array_equal(LABELS[mended.train], LABELS[plain.train])


@pytest.mark.parametrize("part", ["train", "val"])
def test_a_spare_image_of_its_class_replaces_a_barred_one(part):
    plain = draw(test=POOL)
    barred = getattr(plain, part)[2]
    mended = draw(barred=[barred], test=POOL)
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


@pytest.mark.parametrize(
    ("layout", "pattern"), [("{c}/p{p}_{n}.png", r"^(p\d+)_"), ("{c}/of{p}/p{p}_{n}.png", r"of\d+")]
)
def test_a_pattern_in_names_or_folders_keeps_patients_together(tmp_path, layout, pattern):
    save_pictures(tmp_path, {layout.format(c="ab"[n % 2], p=n // 4, n=n): it for n, it in enumerate(SCENES)})
    assert apart(subjects(ImageFolderDataModule(tmp_path, group=pattern, class_folders=True)))
    assert not apart(subjects(ImageFolderDataModule(tmp_path, class_folders=True)))


def test_a_patient_in_the_test_file_is_not_learnt_from(tmp_path):
    patients = np.arange(100) % 10
    np.savez(tmp_path / "train.npz", images=IMAGES[2:], labels=LABELS[2:], patient=patients[2:])
    np.savez(tmp_path / "test.npz", images=IMAGES[:2], labels=LABELS[:2], patient=patients[:2])
    split = ArrayDataModule(tmp_path / "train.npz", tmp_path / "test.npz", group="patient").indices
    assert apart([set(patients[2:][split.train]), set(patients[2:][split.val]), {0, 1}])
    assert len(split.train) + len(split.val) == 80


@pytest.mark.parametrize(
    ("group", "message"),
    [("^s", "1 groups .* too few"), ("patient", "group: .*s0_full"), ("(", "no regular expression")],
)
def test_a_group_that_cannot_work_is_named(tmp_path, group, message):
    with pytest.raises(InputError, match=message):
        ImageFolderDataModule(save_pictures(tmp_path, ORIGINALS), group=group).setup("fit")


def test_the_training_data_names_its_images_and_numbers_their_groups(tmp_path):
    data = ImageFolderDataModule(save_pictures(tmp_path, ORIGINALS | COPIES))
    images = data.train_dataloader().dataset
    scene_of = [Path(name).name.partition("_")[0] for name in images.sample_ids]
    pairs = set(zip(scene_of, images.sample_groups, strict=True))
    assert len(pairs) == len(set(scene_of)) == len(set(images.sample_groups)) == len(images) // 2
    assert ["ab"[label] for _, label in images] == [Path(name).parent.name for name in images.sample_ids]
