"""Copies and groups stay on one side of every split."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning import seed_everything

from pstl_lightning.datamodules import ArrayDataModule, ImageFolderDataModule
from pstl_lightning.errors import InputError
from tests.image_samples import files_of, save_pictures, scenes, stripes

SCENES = scenes(40)
ORIGINALS = {f"{'ab'[n % 2]}/s{n}_full.png": picture for n, picture in enumerate(SCENES)}
COPIES = {f"{'ab'[n % 2]}/s{n}_small.jpg": picture.resize((48, 48)) for n, picture in enumerate(SCENES)}
IMAGES, LABELS = stripes((50, 50))


def subjects(data):
    return [{name.partition("_")[0] for name in part} for part in files_of(data)]


def apart(parts):
    return all(parts) and not any(ours & theirs for ours, theirs in combinations(parts, 2))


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
