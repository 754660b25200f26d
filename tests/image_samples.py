"""Small synthetic image data, and a quiet Trainer, for the image tests."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image
from pytorch_lightning import Trainer

from pstl_lightning.datamodules import ArrayDataModule


def stripes(counts, seed=0, size=8):
    """Return distinct noisy pictures in which the bright row tells the class, and their labels."""
    labels = np.repeat(np.arange(len(counts)), counts)
    images = np.random.default_rng(seed).integers(0, 90, (len(labels), size, size, 3), dtype=np.uint8)
    images[np.arange(len(labels)), (1 + 2 * labels) % size] = 255
    return images, labels


def mnist_files(part, images, labels):
    """Return the contents of MNIST's two files for `train` or `t10k`, by name."""
    return {
        f"{part}-images-idx3-ubyte": struct.pack(">4I", 2051, *images.shape) + images.tobytes(),
        f"{part}-labels-idx1-ubyte": struct.pack(">2I", 2049, len(labels)) + bytes(labels.tolist()),
    }


def save_arrays(path, counts=(20, 20, 20), classes=("ant", "bee", "cat"), seed=0):
    images, labels = stripes(counts, seed)
    np.savez(path, images=images, labels=labels, classes=list(classes))
    return path


def array_data(folder, counts=(20, 20, 20), classes=("ant", "bee", "cat"), seed=0, **options):
    path = save_arrays(folder / f"{'-'.join(classes)}{seed}.npz", counts, classes, seed)
    return ArrayDataModule(path, **options)


def save_folders(root, counts=(8, 8), classes=("ant", "bee"), seed=0):
    for index, (image, label) in enumerate(zip(*stripes(counts, seed), strict=True)):
        (root / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / classes[label] / f"{index:03}.png")
    return root


def pixels_of(loader):
    """Return the set of a loader's unaugmented pictures, as bytes."""
    return {loader.dataset[index][0].numpy().tobytes() for index in range(len(loader.dataset))}


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fixed = {"accelerator": "cpu", "enable_model_summary": False, "num_sanity_val_steps": 0}
    return Trainer(**{"max_epochs": 1, **quiet, **fixed, **options})


def scenes(count, seed=0, size=64):
    """Return distinct pictures with detail at several scales, as photographs have."""
    generator = np.random.default_rng(seed)

    def blobs(cells):
        coarse = Image.fromarray(generator.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    return [Image.fromarray((0.6 * blobs(4) + 0.4 * blobs(16)).astype(np.uint8)) for _ in range(count)]


def save_pictures(root, pictures):
    """Save each picture under its relative path."""
    for name, picture in pictures.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(root / name)
    return root


def files_of(data):
    """Return the names of the files that train, that validate and that are held out."""
    loaders = (data.train_dataloader(), data.val_dataloader(), data.full_test_dataloader())
    return [[Path(it.dataset.samples.inputs.name(i)).name for i in it.dataset.indices] for it in loaders]


def labelled(images):
    """Return each file's class, by its name."""
    return {Path(images.pictures.name(n)).name: images.classes[at] for n, at in enumerate(images.labels)}


def save_noise(root, names, seed=0):
    """Save a small picture of its own under each relative path."""
    pixels = np.random.default_rng(seed).integers(0, 256, (len(names), 8, 8, 3), dtype=np.uint8)
    return save_pictures(root, dict(zip(names, map(Image.fromarray, pixels), strict=True)))
