from unittest.mock import Mock

import numpy as np
import pytest

from pstl_lightning.datamodules import ArrayDataModule
from pstl_lightning.datamodules.images import arrays as array_files
from pstl_lightning.errors import InputError
from pstl_lightning.networks.preprocessing import Preprocessing
from tests.image_samples import save_arrays, stripes

IMAGES, LABELS = stripes((6, 6, 6))
NAMES = np.array(["ant", "bee", "cat"])


def read(folder, **changes):
    arrays = {"images": IMAGES, "labels": LABELS, "classes": NAMES, **changes}
    np.savez(folder / "data.npz", **{key: value for key, value in arrays.items() if value is not None})
    return ArrayDataModule(folder / "data.npz").train_dataloader().dataset.samples


def pixels(images):
    return images.pictures.read(np.arange(len(images)), Preprocessing(8, 8)).permute(0, 2, 3, 1).numpy()


FORMS = {
    "NCHW": IMAGES.transpose(0, 3, 1, 2),
    "unit floats": IMAGES / 255,
    "half floats": (IMAGES / 255).astype(np.float16),
    "floats to 255": IMAGES.astype(np.float32),
    "floats from -1": IMAGES / 127.5 - 1,
    "int64": IMAGES.astype(np.int64),
    "16 bits": IMAGES.astype(np.uint16) * 257,
    "12 bits": (IMAGES / 255 * 4095).round().astype(np.uint16),
    "opaque alpha": np.concatenate([IMAGES, np.full_like(IMAGES[..., :1], 255)], -1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_images_gives_the_same_pixels(tmp_path, form):
    assert np.array_equal(pixels(read(tmp_path, images=FORMS[form])), IMAGES)


@pytest.mark.parametrize("kind", [bool, np.uint8])
def test_binary_images_are_black_and_white(tmp_path, kind):
    bright = IMAGES[..., 0] > 50
    assert np.array_equal(pixels(read(tmp_path, images=bright.astype(kind)))[..., 0], bright * 255)


@pytest.mark.parametrize(
    "changes",
    [
        {"labels": NAMES[LABELS]},
        {"labels": NAMES[LABELS], "classes": None},
        {"labels": NAMES[LABELS].astype("S"), "classes": NAMES.astype("S")},
        {"labels": LABELS[:, None]},
        {"labels": LABELS.astype(float)},
        {"labels": np.eye(3)[LABELS]},
    ],
)
def test_every_form_of_the_labels_gives_the_same_classes(tmp_path, changes):
    found = read(tmp_path, **changes)
    assert (found.labels.tolist(), found.classes) == (LABELS.tolist(), ("ant", "bee", "cat"))


@pytest.mark.parametrize("classes", [None, np.array([3, 7, 11])])
def test_numbers_name_themselves(tmp_path, classes):
    found = read(tmp_path, labels=3 + 4 * LABELS, classes=classes)
    assert (found.labels.tolist(), found.classes) == (LABELS.tolist(), ("3", "7", "11"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": None}, "no array 'images', only labels, classes"),
        ({"labels": None}, "no array 'labels'"),
        ({"images": IMAGES.reshape(18, -1)}, r"shape \(18, 192\)"),
        ({"images": IMAGES[:0]}, r"shape \(0, "),
        ({"images": IMAGES * np.nan}, "NaN"),
        ({"images": (IMAGES - IMAGES.mean()) / IMAGES.std()}, "black and white cannot be told"),
        ({"labels": LABELS[1:]}, "for 18 images"),
        ({"labels": LABELS + 1}, "labels run from 1 to 3"),
        ({"labels": LABELS / 2}, "fractional"),
        ({"labels": np.array(["dog"] * 18)}, "'dog' is not in classes"),
        ({"classes": np.array(["ant", "ant", "cat"])}, "'ant' twice"),
        ({"classes": NAMES.astype(object)}, "Python objects"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        read(tmp_path, **changes)


def test_missing_cut_off_and_oversized_files_are_named(tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    with pytest.raises(InputError, match=r"train: .*data\.npz does not exist"):
        ArrayDataModule(path).setup("fit")
    path.write_bytes(save_arrays(path).read_bytes()[:-200])
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        ArrayDataModule(path).setup("fit")
    monkeypatch.setattr(array_files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        ArrayDataModule(save_arrays(path)).setup("fit")


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(np.lib.format, "read_array", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match=r"not enough memory for .*data\.npz"):
        read(tmp_path)


def test_a_test_file_must_differ_from_the_training_file_and_share_its_classes(tmp_path):
    train = save_arrays(tmp_path / "train.npz")
    with pytest.raises(InputError, match="60 more are repeats or are held out"):
        ArrayDataModule(train, train).setup("fit")
    with pytest.raises(InputError, match="shares no class"):
        ArrayDataModule(train, save_arrays(tmp_path / "test.npz", classes="xyz", seed=1)).setup("fit")


def test_unlabelled_arrays_can_be_predicted_alone(tmp_path):
    np.savez(tmp_path / "new.npz", images=IMAGES[:2])
    data = ArrayDataModule(predict=tmp_path / "new.npz")
    data.setup("predict")
    assert list(next(iter(data.predict_dataloader()))[1]) == ["new.npz[0]", "new.npz[1]"]


def test_names_that_are_not_utf_8_are_refused(tmp_path):
    images, labels = stripes((5, 5))
    np.savez(tmp_path / "tea.npz", images=images, labels=np.char.encode(["thé", "thè"], "cp1252")[labels])
    with pytest.raises(InputError, match=r"tea\.npz.*not UTF-8"):
        ArrayDataModule(tmp_path / "tea.npz").read()
    np.savez(tmp_path / "tea.npz", images=images, labels=np.char.encode(["thé", "thè"], "utf-8")[labels])
    assert ArrayDataModule(tmp_path / "tea.npz").classes == ["thè", "thé"]


def test_a_patient_is_the_same_as_a_float_and_under_a_key_in_another_case(tmp_path):
    images, labels = stripes((20, 20))
    patients = np.arange(40) % 10
    np.savez(tmp_path / "train.npz", images=images[1:], labels=labels[1:], Patient=patients[1:] * 1.0)
    np.savez(tmp_path / "test.npz", images=images[:1], labels=labels[:1], patient=patients[:1])
    split = ArrayDataModule(tmp_path / "train.npz", tmp_path / "test.npz", group="patient").indices
    assert set(patients[1:][[*split.train, *split.val]]) == set(range(1, 10))
