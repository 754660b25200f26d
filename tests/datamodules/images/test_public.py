import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from torchvision import datasets

from pstl_lightning.datamodules import (
    CIFAR10DataModule,
    MNISTDataModule,
    STL10DataModule,
    USPSDataModule,
)
from pstl_lightning.datamodules.images import public
from pstl_lightning.errors import InputError
from tests.image_samples import mnist_files, save_arrays, stripes


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that stands in for MNIST's mirrors, with synthetic images in the real format."""
    served = tmp_path / "served"
    served.mkdir()
    resources = []
    for seed, part in enumerate(("train", "t10k")):
        images, labels = stripes([3] * 10, seed, size=28)
        for stem, content in mnist_files(part, images[..., 0], labels).items():
            name = f"{stem}.gz"
            (served / name).write_bytes(gzip.compress(content))
            resources.append((name, hashlib.md5((served / name).read_bytes()).hexdigest()))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", resources)
        yield served
        server.shutdown()


def test_missing_data_is_downloaded_and_damage_is_named(tmp_path, mirror):
    data = MNISTDataModule(tmp_path / "root")
    data.prepare_data()
    assert np.array_equal(data.read()[1].pictures.pixels, stripes([3] * 10, 1, size=28)[0][..., :1])
    file = tmp_path / "root/MNIST/raw/train-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"MNIST is damaged .*Delete .*root/MNIST"):
        MNISTDataModule(tmp_path / "root").setup("fit")


def test_a_read_only_root_sends_the_download_to_the_cache(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(public.os, "access", lambda path, mode: False)
    monkeypatch.setattr(public, "cache_root", lambda: tmp_path / "cache")
    MNISTDataModule(tmp_path / "root").setup("fit")
    assert (tmp_path / "cache/images/MNIST").exists() and not (tmp_path / "root").exists()


def test_a_failed_download_names_the_remedy(tmp_path, mirror):
    (mirror / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(InputError, match=r"download failed .*404.*PSTL_DATA"):
        MNISTDataModule(tmp_path / "root").prepare_data()


def test_arrays_in_the_data_root_stand_in_for_the_download(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for seed, part in enumerate(("train", "test")):
        save_arrays(tmp_path / f"images/stl10-{part}.npz", seed=seed)
    monkeypatch.setenv("PSTL_DATA", str(tmp_path))
    assert STL10DataModule().classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("kind", "second_class", "flips"),
    [
        (MNISTDataModule, "1", False),
        (USPSDataModule, "1", False),
        (CIFAR10DataModule, "automobile", True),
        (STL10DataModule, "bird", True),
    ],
)
def test_real_data_splits_share_no_picture(real_data, kind, second_class, flips):
    data = kind()
    (train, test), split = data.read(), data.indices
    parts = ((train, split.train), (train, split.val), (test, split.full_test))
    one, two, three = ({image.tobytes() for image in of.pictures.pixels[at]} for of, at in parts)
    assert (len(one), len(two), len(split.test), len(split.full_test)) == (360, 40, 40, len(test))
    assert not (one & two or one & three or two & three)
    assert (data.classes[1], data.augmentation.flip) == (second_class, flips)
