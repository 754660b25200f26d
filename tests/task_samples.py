"""Small data for each task in each domain, in which three signs decide the labels."""

import numpy as np
import pandas as pd
from PIL import Image
from tokenizers import Tokenizer

from tests.text_samples import FILLERS, tiny_backbone

NAMES = ["=cat", "$x^2", "Ωmega"]
"""A formula, the start of one for matplotlib, and another script."""
TASKS = {"classes": "multiclass", "labels": "multilabel", "numbers": "regression"}
SIZES = {"train": 90, "test": 30, "source": 60}


def signs_and_labels(task, count, seed):
    """Return how strongly each sample shows each sign, from 0 to 3, and the table's columns for that."""
    random = np.random.default_rng(seed)
    if task == "numbers":
        signs = random.integers(0, 4, (count, 3))
        table = pd.DataFrame({NAMES[0]: 5000.0 + 300 * signs[:, 0], NAMES[1]: signs[:, 1] / -10})
        table.loc[::7, NAMES[1]] = np.nan
        return signs, table
    present = (
        np.eye(3, dtype=bool)[np.arange(count) % 3] if task == "classes" else random.random((count, 3)) < 0.4
    )
    return 3 * present, pd.DataFrame({"label": [";".join(np.array(NAMES)[row]) for row in present]})


def label_options(task):
    return {
        "classes": {"label_column": "label"},
        "labels": {"label_separator": ";"},
        "numbers": {"label_column": NAMES[:2]},
    }[task]


class Images:
    """A sign is a bright row."""

    data = "ImageFolderDataModule"
    id_column = "file"

    def write(self, folder, task):
        tables = {}
        for seed, (part, count) in enumerate(SIZES.items()):
            signs, tables[part] = signs_and_labels(task, count, seed)
            pixels = np.random.default_rng(seed).integers(0, 60, (count, 8, 8, 3))
            pixels[:, 1:6:2] += 60 * signs[:, :, None, None]
            root = folder / ("source" if part == "source" else "target")
            (root / f"pictures{seed}").mkdir(parents=True)
            files = [f"pictures{seed}/{at:03}.png" for at in range(count)]
            for file, picture in zip(files, pixels.astype(np.uint8), strict=True):
                Image.fromarray(picture).save(root / file)
            tables[part].assign(file=files).to_csv(
                root / f"{part.replace('source', 'train')}.csv", index=False
            )

        def data(name):
            options = {"data_dir": str(folder / name), "augment": 0, **label_options(task)}
            return {"class_path": self.data, "init_args": options}

        model = {
            "class_path": "ImageRegressor" if task == "numbers" else "ImageClassifier",
            "init_args": {"image_size": 8, "learning_rate": 3e-3, "taps": True},
        }
        config = {"model": model, "source": data("source"), "data": data("target")}
        return config | {"trainer": {"max_epochs": 2}}, tables

    def to_predict(self, folder):
        return f"--data.predict_dir={folder / 'target/pictures1'}"

    def onnx_inputs(self, folder, metadata):
        pixels = np.stack([Image.open(path) for path in sorted((folder / "target/pictures1").iterdir())])
        return {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255}


class Texts:
    """A sign is a word, as often as it is strong."""

    data = "TextDataModule"
    id_column = "row"
    words = ("apple", "cat", "rome")

    def write(self, folder, task):
        tables = {}
        for seed, part in enumerate(("train", "test")):
            signs, tables[part] = signs_and_labels(task, SIZES[part], seed)
            random = np.random.default_rng(seed)
            words = ([*np.repeat(self.words, row), *random.choice(FILLERS, 12 - row.sum())] for row in signs)
            texts = [" ".join(random.permutation(own)) for own in words]
            tables[part].assign(text=texts).to_csv(folder / f"{part}.csv", index=False)
        files = {part: str(folder / f"{part}.csv") for part in tables}
        model = {
            "class_path": "TextRegressor" if task == "numbers" else "TextClassifier",
            "init_args": {"backbone": tiny_backbone(folder / "backbone"), "learning_rate": 3e-3},
        }
        data = {"class_path": self.data, "init_args": files | label_options(task)}
        return {"model": model, "data": data, "trainer": {"max_epochs": 2}}, tables

    def to_predict(self, folder):
        return f"--data.predict={folder / 'test.csv'}"

    def onnx_inputs(self, folder, metadata):
        texts = list(pd.read_csv(folder / "test.csv")["text"])
        encoded = Tokenizer.from_str(metadata["tokenizer"]).encode_batch(texts)
        return {
            "input_ids": np.array([own.ids for own in encoded]),
            "attention_mask": np.array([own.attention_mask for own in encoded]),
        }


DOMAINS = {"images": Images(), "texts": Texts()}
