"""The labelled texts that every method of a benchmark gets."""

import numpy as np
import pandas as pd

from pstl_lightning import TextDataModule
from pstl_lightning.datamodules.splits.by_class import stratified_order
from pstl_lightning.downloads import cache_folder
from pstl_lightning.files import atomic_write, find_data
from pstl_lightning.modules.texts.module import DEFAULT_BACKBONE
from pstl_lightning.seeding import derive_seed, run_seed

TEXTS = ["trec", "sst2", "subj", "banking77"]
ENCODER = DEFAULT_BACKBONE


def read(task, part):
    return pd.read_csv(find_data(f"text/{task}/{part}.csv", "task"))


def draw(task, labels, seed):
    """Return a stratified draw of the training texts. No test text is among them."""
    pool = read(task, "train")
    pool = pool[~pool.text.isin(read(task, "test").text)].drop_duplicates("text")
    codes, _ = pd.factorize(pool.label, sort=True)
    random = np.random.default_rng(derive_seed(seed, "split"))
    return pool.iloc[stratified_order(np.arange(len(pool)), codes, random)[:labels]]


class Drawn(TextDataModule):
    """The run's seed's draw from a task, with the task's own test file."""

    def __init__(self, task: str, labels: int = 400):
        path = cache_folder() / "draws" / f"{task}-{labels}-{run_seed()}.csv"
        with atomic_write(path) as partial:
            draw(task, labels, run_seed()).to_csv(partial, index=False)
        super().__init__(path, f"text/{task}/test.csv", split="enough", test_size=40)
