import bz2
import gzip
import hashlib
import io
import tarfile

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


def publish(mirror, name, content):
    mirror.files[f"/{name}"] = content
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def mirror(mirror, monkeypatch):
    """It stands in for MNIST's mirrors, with synthetic images in the real format."""
    resources = []
    for seed, part in enumerate(("train", "t10k")):
        images, labels = stripes([3] * 10, seed, size=28)
        for stem, content in mnist_files(part, images[..., 0], labels).items():
            resources.append((f"{stem}.gz", publish(mirror, f"{stem}.gz", gzip.compress(content))))
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{mirror.url}/"])
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    return mirror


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
    del mirror.files["/train-images-idx3-ubyte.gz"]
    with pytest.raises(InputError, match=r"download failed.*404.*PSTL_DATA"):
        MNISTDataModule(tmp_path / "root").prepare_data()


def test_mnist_comes_from_the_next_mirror_and_through_passing_faults(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"{mirror.url}/gone/", f"{mirror.url}/"])
    mirror.faults = [404, 503, "cut"]

    assert len(MNISTDataModule(tmp_path / "root").read()[0]) == 30


def test_usps_replaces_a_file_that_an_earlier_download_left_cut(tmp_path, mirror, monkeypatch):
    lines = (f"{digit} " + " ".join(f"{at}:{digit / 10}" for at in range(256)) for digit in range(1, 11))
    content = bz2.compress("\n".join(lines).encode())
    for split, name in (("train", "usps.bz2"), ("test", "usps.t.bz2")):
        place = [f"{mirror.url}/{name}", name, publish(mirror, name, content)]
        monkeypatch.setitem(datasets.USPS.split_list, split, place)
    (tmp_path / "usps.bz2").write_bytes(content[:50])
    mirror.faults = ["cut", 503]

    assert [images.labels.tolist() for images in USPSDataModule(tmp_path).read()] == [list(range(10))] * 2


def test_an_archive_is_fetched_through_passing_faults_and_unpacked(tmp_path, mirror, monkeypatch):
    files = {"class_names.txt": b"ant\nbee\n"}
    for part in ("train", "test"):
        files |= {f"{part}_X.bin": bytes(2 * 3 * 96 * 96), f"{part}_y.bin": bytes([1, 2])}
        listed = [[name, hashlib.md5(files[name]).hexdigest()] for name in files if name.startswith(part)]
        monkeypatch.setattr(datasets.STL10, f"{part}_list", listed)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"stl10_binary/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(datasets.STL10, "url", f"{mirror.url}/stl.tar.gz")
    monkeypatch.setattr(datasets.STL10, "tgz_md5", publish(mirror, "stl.tar.gz", packed.getvalue()))
    mirror.faults = [503, "cut"]

    assert STL10DataModule(tmp_path).read()[0].classes == ("ant", "bee") and len(mirror.asked) == 3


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
