"""A network reads every image in the range that it was trained with."""

import numpy as np
import pytest
import torch
from PIL import Image

from pstl_lightning.datamodules import ArrayDataModule, ImageFolderDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.modules import ImageClassifier
from tests.image_samples import quiet_trainer, save_pictures, stripes

IMAGES, LABELS = stripes((6, 6))
GREY = IMAGES[..., 0].astype(np.uint16)
DARK, BRIGHT = GREY[0] * 16, GREY[1] * 257


def arrays(path, images):
    np.savez(path, images=images, labels=LABELS[: len(images)])
    return path


def served(module, data):
    """Return the first image as the network gets it, in 0..255."""
    seen = []
    hook = module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
    quiet_trainer().predict(module, data)
    hook.remove()
    return (255 * seen[0]).round().numpy()


def load(module, data):
    """Make the loader outside a Trainer, where an error would leave Lightning's patch on DataLoader."""
    module.attach_to(data)
    data.predict_dataloader()


def trained(tmp_path, images, **options):
    module = ImageClassifier(image_size=8)
    module.adapt_to(ArrayDataModule(arrays(tmp_path / "train.npz", images), **options))
    return module


@pytest.mark.parametrize("carrier", ["checkpoint", "export"])
def test_a_dark_16_bit_image_reads_alike_alone_in_company_and_as_a_file(tmp_path, carrier):
    module, trainer = ImageClassifier(image_size=8), quiet_trainer()
    trainer.fit(module, ArrayDataModule(arrays(tmp_path / "train.npz", GREY * 257)))
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    later = ImageClassifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    if carrier == "export":
        later = ImageClassifier()
        later.import_weights(*module.export_weights())
    for data in (
        ArrayDataModule(predict=arrays(tmp_path / "alone.npz", [DARK])),
        ArrayDataModule(predict=arrays(tmp_path / "both.npz", [DARK, BRIGHT])),
        ArrayDataModule(predict=arrays(tmp_path / "wide.npz", [DARK.astype(np.float32)])),
        ImageFolderDataModule(predict_dir=save_pictures(tmp_path / "png", {"a.png": Image.fromarray(DARK)})),
        ImageFolderDataModule(predict_dir=save_pictures(tmp_path / "pgm", {"a.pgm": Image.fromarray(DARK)})),
    ):
        assert np.array_equal(served(later, data), (DARK / 257).round())


def test_a_dark_test_file_stays_dark(tmp_path):
    data = ArrayDataModule(arrays(tmp_path / "a.npz", GREY * 257), arrays(tmp_path / "b.npz", GREY * 16))
    assert max(images.max() for images, _ in data.full_test_dataloader()) <= torch.tensor(16 / 255)


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (IMAGES, GREY / 255, GREY),
        (IMAGES, GREY.astype(np.int64), GREY),
        (IMAGES, GREY * 257, GREY),
        (IMAGES, (GREY % 2).astype(np.uint8), GREY % 2),
        (IMAGES, GREY > 50, 255 * (GREY > 50)),
        (GREY / 127.5 - 1, (GREY // 2 + 128) / 127.5 - 1, GREY // 2 + 128),
        (GREY * 16, IMAGES, GREY),
    ],
)
def test_other_numbers_are_read_where_their_range_is_clear(tmp_path, training, later, expected):
    data = ArrayDataModule(predict=arrays(tmp_path / "new.npz", later))
    assert np.array_equal(served(trained(tmp_path, training), data), expected[0])


@pytest.mark.parametrize(
    ("training", "later", "white"),
    [(GREY * 16, GREY * 257, 65535), (IMAGES, GREY * 16, 4080), (GREY * 1.0, GREY / 255, 1)],
)
def test_pixels_that_do_not_fit_trainings_range_need_pixel_range(tmp_path, training, later, white):
    module, path = trained(tmp_path, training), arrays(tmp_path / "new.npz", later)
    with pytest.raises(InputError, match=r"new\.npz.*training images were.*pixel_range"):
        load(module, ArrayDataModule(predict=path))
    assert np.array_equal(served(module, ArrayDataModule(predict=path, pixel_range=(0, white))), GREY[0])


def test_pixel_range_makes_signed_values_readable_and_is_kept(tmp_path):
    signed = GREY.astype(np.int16) * 8 - 1000
    with pytest.raises(InputError, match="black and white cannot be told"):
        trained(tmp_path, signed)
    module = trained(tmp_path, signed, pixel_range=(-1000, 1040))
    assert np.array_equal(served(module, ArrayDataModule(predict=tmp_path / "train.npz")), GREY[0])


def test_weights_without_a_range_take_that_of_the_training_images(tmp_path):
    module, new = ImageClassifier(image_size=8, classes=2), arrays(tmp_path / "new.npz", [DARK])
    data = ArrayDataModule(arrays(tmp_path / "train.npz", GREY * 257), predict=new)
    assert np.array_equal(served(module, data), (DARK / 257).round())
    with pytest.raises(InputError, match="do not say which values are black and white"):
        load(module, ArrayDataModule(predict=new))
