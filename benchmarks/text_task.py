"""The text example as a task for the command line: seeded splits, and the images' rules for baselines."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningDataModule

from pstl_lightning.datamodules.splits.by_class import stratified_order
from pstl_lightning.files import find_data
from pstl_lightning.modules.supervised.linear_probe import fit_head
from pstl_lightning.readout import Features
from pstl_lightning.seeding import derive_seed, run_seed
from pstl_lightning.tasks.multiclass.task import Multiclass
from pstl_lightning.tasks.task import Answers

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import texts


class TextData(LightningDataModule):
    """A stratified draw of `labels` texts, a tenth of which validate. No test text is among them."""

    def __init__(self, name: str, labels: int = 400):
        super().__init__()
        pool, test = (pd.read_csv(find_data(f"text/{name}/{part}.csv", "name")) for part in ("train", "test"))
        pool = pool[~pool.text.isin(test.text)].drop_duplicates("text")
        self.classes = sorted(set(pool.label))
        codes = np.array([self.classes.index(label) for label in pool.label])
        random = np.random.default_rng(derive_seed(run_seed(), "split"))
        drawn = stratified_order(
            stratified_order(np.arange(len(pool)), codes, random)[:labels], codes, random
        )
        self.train, self.val = pool.iloc[drawn[: -labels // 10]], pool.iloc[drawn[-labels // 10 :]]
        self.test = test.sort_values("text", key=lambda column: column.str.len())
        parts = (self.train, self.val, self.test)
        self.loaders = [texts.loader(part, self.classes, shuffle=part is self.train) for part in parts]

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]

    def test_dataloader(self):
        return self.loaders[2]


class TextTask(texts.TextClassifier):
    metric, mode, pretrained = "accuracy", "max", True
    monitor, monitor_mode = "val_score", "max"

    def trainer_defaults(self, stage, method):
        return {"max_epochs": 10, "patience": None, "keep_last": True}

    def on_validation_start(self):
        self.scored = []

    def validation_step(self, batch):
        self.scored.append((self.network(**batch[0]).float(), batch[1]))

    def on_validation_epoch_end(self):
        logits, labels = map(torch.cat, zip(*self.scored, strict=True))
        names = [str(index) for index in range(logits.shape[1])]
        self.answers = Answers(logits.cpu(), labels.cpu(), names)
        scores = Multiclass(self.metric).scores(self.answers, testing=False)
        prefix = "test" if self.trainer.testing else "val"
        self.log_dict({f"{prefix}_{name}": value for name, value in scores.items()})

    on_test_start, test_step, on_test_epoch_end = (
        on_validation_start,
        validation_step,
        on_validation_epoch_end,
    )

    def conclude(self, datamodule, folder):
        return Multiclass(self.metric, noun="texts").report(self.answers, folder)

    def fit_probe(self, datamodule):
        head, seen, labels = self.network.head, [], []
        with torch.no_grad(), head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for tokens, classes in datamodule.train_dataloader():
                self.network.eval()(**tokens)
                labels.append(classes)
        task = Multiclass(self.metric)
        task.names = [str(index) for index in range(head.out_features)]
        fit = fit_head(Features.of(torch.cat(seen)), torch.cat(labels), task)
        head.load_state_dict({"weight": fit.weight.T, "bias": fit.bias})
