"""Splits, augmentation and saved state, which all image DataModules share."""

import numpy as np
import pytest
import torch
from pytorch_lightning import seed_everything
from torch.utils.data import DataLoader

from pstl_lightning.datamodules import ArrayDataModule, FontDigitsDataModule, HandwrittenDigitsDataModule
from pstl_lightning.datamodules.images.augmentation import DRAWS, Augmentation
from pstl_lightning.errors import InputError
from tests.image_samples import array_data, pixels_of, save_arrays, stripes


def parts(data):
    loaders = (data.train_dataloader, data.val_dataloader, data.full_test_dataloader)
    return [pixels_of(loader()) for loader in loaders]


def labels_of(loader):
    return torch.cat([labels for _, labels in loader])


def test_limited_is_360_40_40_and_stratified():
    data = FontDigitsDataModule()
    loaders = (data.train_dataloader, data.val_dataloader, data.test_dataloader, data.full_test_dataloader)
    counts = [labels_of(loader()).bincount().tolist() for loader in loaders]
    assert counts == [[36] * 10, [4] * 10, [4] * 10, [60] * 10]


def test_batches_are_three_channel_floats_of_the_network_size():
    images, labels = next(iter(HandwrittenDigitsDataModule().train_dataloader()))
    assert (images.shape, images.dtype, labels.dtype) == ((32, 3, 32, 32), torch.float32, torch.int64)
    assert (images.min(), images.max()) == (0, 1)


def test_fifty_labels_leave_five_to_validate():
    data = FontDigitsDataModule(train_size=50)
    assert labels_of(data.val_dataloader()).bincount(minlength=10).max() == 1
    assert (len(data.indices.train), len(data.indices.val)) == (45, 5)


def test_the_seed_decides_the_split(tmp_path):
    def split(seed):
        seed_everything(seed)
        return array_data(tmp_path).indices.train.tolist()

    assert split(1) == split(1) != split(2)


@pytest.mark.parametrize("own_test", [False, True])
def test_a_repeated_picture_is_never_in_two_parts(tmp_path, own_test):
    images, labels = stripes((20, 20))
    np.savez(tmp_path / "train.npz", images=np.tile(images, (3, 1, 1, 1)), labels=np.tile(labels, 3))
    np.savez(tmp_path / "test.npz", images=images[::4], labels=labels[::4])
    data = ArrayDataModule(tmp_path / "train.npz", tmp_path / "test.npz" if own_test else None)
    train, val, test = parts(data)
    assert len(train | val | test) == len(train) + len(val) + len(test) == 40


def test_a_source_never_trains_on_what_its_target_holds_out(tmp_path):
    source, target = array_data(tmp_path, split="enough"), array_data(tmp_path, train_size=30)
    target.pair_with(source)
    _, val, test = parts(target)
    assert not set.union(*parts(source)) & (val | test)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_size": 61}, "train_size: 61 images asked for, but .* has 60"),
        ({"train_size": 60}, "left to test on"),
        ({"train_size": 3}, "each of 3 classes"),
        ({"train_size": 0}, "train_size"),
        ({"train_size": 50, "test_size": 11}, "test_size: 11 images asked for"),
        ({"val_split": 0}, "val_split"),
        ({"val_split": 47}, "val_split"),
        ({"split": "most"}, "limited or enough"),
        ({"batch_size": 0}, "batch_size"),
        ({"augment": -1}, "augment"),
        ({"pixel_range": (1, 0)}, "pixel_range"),
    ],
)
def test_impossible_options_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        array_data(tmp_path, **options).setup("fit")


def test_saved_state_restores_the_split_after_setup(tmp_path):
    seed_everything(1)
    trained = array_data(tmp_path, train_size=30)
    seed_everything(2)
    later = array_data(tmp_path, train_size=20)
    later.setup("test")
    later.load_state_dict(trained.state_dict())
    assert parts(later) == parts(trained)


def test_images_added_since_a_checkpoint_do_not_move_its_training_images_into_the_test(tmp_path):
    trained = array_data(tmp_path, train_size=30)
    (old, old_labels), (new, new_labels) = stripes((20, 20, 20)), stripes((5, 5, 5), seed=1)
    np.savez(tmp_path / "more.npz", images=np.r_[new, old], labels=np.r_[new_labels, old_labels])
    later = ArrayDataModule(tmp_path / "more.npz", train_size=30)
    later.load_state_dict(trained.state_dict())
    train, val, test = parts(later)
    assert [train, val] == parts(trained)[:2]
    assert len(test) == 45 and not test & (train | val)


def test_a_copy_depends_on_neither_batch_nor_order_and_copy_zero_is_plain(tmp_path):
    def copy(number, batch_size, **options):
        dataset = array_data(tmp_path, **options).train_dataloader().dataset
        dataset.set_epoch(7)
        dataset.set_epoch(number)
        return torch.cat([images for images, _ in DataLoader(dataset, batch_size)])

    assert torch.equal(copy(1, 1), copy(1, 32))
    assert (copy(1, 32) != copy(2, 32)).flatten(1).any(1).all()
    assert torch.equal(copy(0, 32), copy(3, 32, augment=False))


def test_workers_see_the_epoch_that_the_sampler_was_given(tmp_path):
    def epoch(number, workers):
        loader = array_data(tmp_path, num_workers=workers).train_dataloader()
        loader.sampler.set_epoch(number)
        return torch.cat([images for images, _ in loader])

    assert torch.equal(epoch(3, 1), epoch(3, 0))


def test_only_flip_mirrors_and_the_paper_keeps_its_colour():
    page = torch.ones(64, 1, 16, 16)
    page[..., 6:10, 3:6] = 0
    draws = 2 * torch.rand(64, DRAWS, generator=torch.Generator().manual_seed(0)) - 1
    plain, flipped = Augmentation(1, flip=False)(page, draws), Augmentation(1, flip=True)(page, draws)
    assert (plain[..., 10:] == 1).all()
    assert 20 < (flipped[..., 10:] < 1).flatten(1).any(1).sum() < 44


def test_an_oblong_image_is_turned_without_being_sheared():
    disc = ((torch.arange(64.0) - 31.5)[:, None] ** 2 + (torch.arange(64.0) - 31.5) ** 2 < 100).float()[
        None, None
    ]
    turn = Augmentation(3, flip=False)
    draws = torch.eye(1, DRAWS)
    torch.testing.assert_close(
        turn(disc[..., 16:48], draws), turn(disc, draws)[..., 16:48], atol=1e-4, rtol=0
    )


def test_the_classes_and_their_counts_are_said(tmp_path, caplog):
    caplog.set_level("INFO")
    array_data(tmp_path, (20, 10, 5)).setup("fit")
    assert "35 images. Classes: ant (20), bee (10), cat (5)." in caplog.text


def test_unknown_data_is_not_mirrored_by_default(tmp_path):
    assert not array_data(tmp_path).augmentation.flip


def test_test_labels_follow_the_names_of_the_training_file(tmp_path):
    train = save_arrays(tmp_path / "train.npz", classes=("automobile", "bird", "cat"))
    test = save_arrays(tmp_path / "test.npz", (1, 2, 3), ("Bird", "car", "monkey"), seed=1)
    data = ArrayDataModule(train, test)
    assert data.classes == ["automobile", "bird", "cat", "monkey"]
    assert labels_of(data.full_test_dataloader()).tolist() == [1, 0, 0, 3, 3, 3]
