import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.datamodules.images import decoding
from pstl_lightning.datamodules.images.decoding import FilePictures
from pstl_lightning.errors import InputError
from pstl_lightning.networks.preprocessing import Preprocessing
from tests.image_samples import pixels_of, save_folders

# No symmetry, so any turn or mirror shows.
GREY = np.add.outer(np.arange(32) * 6, np.arange(32) * 2).astype(np.uint8)
PICTURE = Image.fromarray(GREY)


def read(*paths):
    return FilePictures(paths).read(np.arange(len(paths)), Preprocessing()).permute(0, 2, 3, 1).numpy()


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.rotate(90).save(path, exif=exif, quality=98)


def ink_on_clear(colour, alpha):
    return Image.merge("LA", [Image.new("L", (32, 32), colour), Image.fromarray(alpha)])


SAVERS = {
    "grey.PNG": PICTURE.save,
    "rgb.bmp": PICTURE.convert("RGB").save,
    "palette.gif": PICTURE.convert("P").save,
    "cmyk.jpg": lambda path: PICTURE.convert("CMYK").save(path, quality=98),
    "large.webp": lambda path: PICTURE.resize((300, 200)).save(path, lossless=True),
    "turned.JPEG": turned,
    "turned.tiff": lambda path: PICTURE.rotate(90).save(path, tiffinfo={0x0112: 6}),
    "16bit.png": Image.fromarray(GREY.astype(np.uint16) * 257).save,
    "12bit.tif": Image.fromarray(GREY.astype(np.uint16) * 16).save,
    "float.tif": Image.fromarray(GREY / np.float32(255)).save,
    "black_ink.png": ink_on_clear(0, 255 - GREY).save,
    "white_ink.png": ink_on_clear(255, GREY).save,
    "really_png.jpg": lambda path: PICTURE.save(path, "PNG"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_picture(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert np.abs(read(tmp_path / name)[0].astype(int) - GREY[..., None]).max() <= 3


def test_a_dark_16_bit_picture_stays_dark_beside_a_bright_one(tmp_path):
    for name, factor in (("bright.png", 257), ("dark.png", 16)):
        Image.fromarray(GREY.astype(np.uint16) * factor).save(tmp_path / name)
    assert read(tmp_path / "bright.png", tmp_path / "dark.png").max((1, 2, 3)).tolist() == [248, 15]


def test_stray_files_are_skipped_and_nested_images_found(tmp_path, caplog):
    caplog.set_level("INFO")
    save_folders(tmp_path)
    for stray in (
        "notes.txt",
        "ant/Thumbs.db",
        "ant/._000.png",
        "__MACOSX/a.png",
        ".cache/a.png",
        "none/a.txt",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "bee/2024").mkdir()
    PICTURE.save(tmp_path / "bee/2024/deep.JPG")
    (tmp_path / "bee/2024/loop").symlink_to(tmp_path / "bee")
    found, _ = ImageFolderDataModule(tmp_path).read()
    assert (found.classes, np.bincount(found.labels).tolist()) == (("ant", "bee"), [8, 9])
    assert ".txt (2), .db (1)" in caplog.text


@pytest.mark.parametrize("name", ["empty.png", "cut.jpg", "photo.HEIC", "huge.png", "script.png"])
def test_an_unreadable_image_is_named_by_setup(tmp_path, monkeypatch, name):
    path = save_folders(tmp_path) / "bee" / name
    path.write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n" if name == "script.png" else b"")
    if name in ("cut.jpg", "huge.png"):
        PICTURE.save(path)
    if name == "cut.jpg":
        path.write_bytes(path.read_bytes()[:-40])
    if name == "huge.png":
        monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match=f"Cannot read the image .*{name}"):
        ImageFolderDataModule(tmp_path).setup("fit")


@pytest.mark.parametrize("name", ["film.gif", "stack.tiff", "film.webp", "film.png"])
def test_several_frames_are_refused_unless_the_first_is_asked_for(tmp_path, name):
    PICTURE.save(tmp_path / name, save_all=True, append_images=[PICTURE.rotate(90)], lossless=True)
    with pytest.raises(InputError, match=f"{name} has 2 frames.*first_frame"):
        ImageFolderDataModule(predict_dir=tmp_path).setup("predict")
    images, _ = next(iter(ImageFolderDataModule(predict_dir=tmp_path, first_frame=True).predict_dataloader()))
    assert np.array_equal((255 * images[0, 0]).round(), GREY)


@pytest.mark.parametrize(("kind", "size"), [("MPO", 32), ("TIFF", 8)])
def test_a_depth_map_or_preview_is_no_second_frame(tmp_path, kind, size):
    PICTURE.save(tmp_path / "photo", kind, save_all=True, append_images=[Image.new("L", (size, size))])
    assert np.abs(read(tmp_path / "photo")[0].astype(int) - GREY[..., None]).max() <= 3


def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    PICTURE.save(tmp_path / "a.png")
    monkeypatch.setattr(Image.Image, "convert", Mock(side_effect=MemoryError))
    with pytest.raises(InputError, match=r"not enough memory for the image .*a\.png"):
        read(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train", "test"),
        ("train", "Val"),
        ("training_set", "test_set"),
        ("TrainData", "Hold-out test"),
        ("trainset", "dev"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_folders_are_not_taken_for_classes(tmp_path, train, held_out):
    save_folders(tmp_path / train)
    save_folders(tmp_path / held_out, (3,), ("Bee",), seed=1)
    data = ImageFolderDataModule(tmp_path)
    assert data.classes == ["ant", "bee"]
    assert next(iter(data.full_test_dataloader()))[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("classes", [["bus", "train"], ["cup", "freight_train", "test_tube"]])
def test_a_class_may_be_called_train(tmp_path, classes):
    assert ImageFolderDataModule(save_folders(tmp_path, (4,) * len(classes), classes)).classes == classes


@pytest.mark.parametrize("outer", [["apprentissage", "essai"], ["train_a", "train_b"]])
def test_folders_that_could_be_splits_are_classes_only_when_told(tmp_path, outer):
    for seed, name in enumerate(outer):
        save_folders(tmp_path / name, seed=seed)
    with pytest.raises(InputError, match=f"{', '.join(outer)}.*data_dir and test_dir.*class_folders"):
        ImageFolderDataModule(tmp_path).setup("fit")
    assert ImageFolderDataModule(tmp_path, class_folders=True).classes == outer


def test_split_folders_without_labels_are_not_learnt_as_classes(tmp_path):
    with pytest.raises(InputError, match=r"no class folders.*no table"):
        ImageFolderDataModule(save_folders(tmp_path, classes=("train_images", "test_images"))).setup("fit")


def test_a_test_picture_saved_again_in_training_is_not_trained_on(tmp_path):
    train, test = save_folders(tmp_path / "train"), save_folders(tmp_path / "test", seed=1)
    Image.open(test / "ant/000.png").convert("RGBA").save(train / "ant/copy.tiff")
    data = ImageFolderDataModule(tmp_path)
    labelled = pixels_of(data.train_dataloader()) | pixels_of(data.val_dataloader())
    assert len(labelled) == 16 and not labelled & pixels_of(data.full_test_dataloader())


def test_unlabelled_folders_can_be_predicted_but_not_trained_on(tmp_path):
    loose = save_folders(tmp_path / "all") / "ant"
    shutil.copytree(tmp_path / "all", tmp_path / "contest/train")
    shutil.copytree(loose, tmp_path / "contest/test")
    for options in ({"predict_dir": loose}, {"data_dir": loose}, {"data_dir": tmp_path / "contest"}):
        data = ImageFolderDataModule(**options)
        data.setup("predict")
        names = next(iter(data.predict_dataloader()))[1]
        assert [name[-7:] for name in names] == [f"{index:03}.png" for index in range(8)]
    with pytest.raises(InputError, match="no class folders"):
        ImageFolderDataModule(loose).setup("fit")


def test_one_class_is_refused(tmp_path):
    with pytest.raises(InputError, match="two classes or more"):
        ImageFolderDataModule(save_folders(tmp_path, (8,))).setup("fit")
