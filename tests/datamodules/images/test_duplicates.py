import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from pstl_lightning.datamodules import ImageFolderDataModule
from pstl_lightning.datamodules.images.duplicates import find_duplicates, sketch
from tests.image_samples import scenes


def jpeg(picture, quality):
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def pairs(pictures, most=99):
    sketches = np.concatenate([sketch(np.atleast_3d(picture)[None]) for picture in pictures])
    return {tuple(sorted(pair)) for pair in find_duplicates(sketches, np.full(len(sketches), most)).tolist()}


COPIES = {
    "recompressed": lambda picture: jpeg(picture, 60),
    "halved": lambda picture: picture.resize((32, 32), Image.Resampling.BILINEAR),
    "every other pixel": lambda picture: np.asarray(picture)[::2, ::2],
    "enlarged": lambda picture: picture.resize((700, 700)),
    "squashed and recompressed": lambda picture: jpeg(picture.resize((80, 48)), 75),
    "shrunk and blown up": lambda picture: picture.resize((32, 32)).resize((64, 64)),
}


@pytest.mark.parametrize("name", COPIES)
def test_each_copy_is_paired_with_its_original_and_nothing_else(name):
    originals = scenes(40)
    assert pairs([*originals, *map(COPIES[name], originals[:10])]) == {(n, 40 + n) for n in range(10)}


def test_many_copies_of_one_picture_are_all_found():
    first, *others = scenes(40)
    found = pairs([first, *(jpeg(first, quality) for quality in range(60, 96, 3)), *others])
    assert {index for pair in found for index in pair} == set(range(13))


def test_handwritten_digits_are_no_copies():
    assert not pairs((load_digits().images * 15).astype(np.uint8))


def test_faint_tiles_of_one_colour_are_no_copies():
    sea = np.random.default_rng(0).normal((30, 60, 90), 1, (200, 32, 32, 3))
    assert not pairs([*sea.astype(np.uint8), np.zeros((8, 8), np.uint8), np.ones((8, 8), np.uint8)])


def test_exposures_of_one_scene_with_noise_of_their_own_are_no_copies():
    shots = np.repeat(np.stack(scenes(10)), 3, 0) + np.random.default_rng(0).normal(0, 6, (30, 64, 64, 3))
    assert not pairs(shots.clip(0, 255).astype(np.uint8))


def test_one_shape_in_two_colours_is_two_pictures():
    shape = np.asarray(scenes(1)[0].convert("L"))[..., None]
    assert not pairs([(shape * np.array(colour)).astype(np.uint8) for colour in ((1, 0, 0), (0, 0.51, 0))])


def test_a_look_that_too_many_share_is_no_copy():
    first, *others = scenes(5)
    assert not pairs([*(first.point(lambda v, n=n: v + (v % 7 == n)) for n in range(6)), *others], most=2)


@pytest.mark.parametrize("name", ["elpv", "eurosat"])
def test_real_solar_cells_and_satellite_tiles_are_no_copies(real_data, name):
    sketches = ImageFolderDataModule(real_data / "images" / name / "test").read()[0].pictures.sketches
    assert not len(find_duplicates(sketches, np.full(len(sketches), 99)))
