"""Adapt a Hugging Face encoder to a CSV file with the columns `text` and `label`.

pip install '.[transformers]'
python examples/texts.py reviews.csv
"""

import sys

import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from pstl_lightning import ParameterSearch, add_taps

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class TextNetwork(torch.nn.Module):
    """An encoder, the mean of its real tokens, and a linear head."""

    def __init__(self, classes, encoder):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder, use_kernels=False).train()
        self.encoder.pooler = None
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, input_ids, attention_mask):
        tokens, real = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return self.head((tokens * real).sum(1) / real.sum(1))


class TextClassifier(LightningModule):
    learning_rates, learning_rate = (5e-5, 1.5e-4), 1e-4

    def __init__(self, classes: int, encoder: str = ENCODER):
        super().__init__()
        self.network = add_taps(TextNetwork(classes, encoder))

    def training_step(self, batch):
        return F.cross_entropy(self.network(**batch[0]), batch[1])

    def test_step(self, batch):
        right = self.network(**batch[0]).argmax(1) == batch[1]
        self.log("test_accuracy", right.float().mean(), batch_size=len(right))

    def configure_optimizers(self):
        """For fine-tuning, to compare with. The search takes no step with it."""
        groups = [{"params": part.parameters()} for part in (self.network.encoder, self.network.head)]
        optimizer = torch.optim.AdamW(groups, fused=True)
        rates, steps = [self.learning_rate, 20 * self.learning_rate], self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, max(steps, 10))
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def loader(table: pd.DataFrame, classes, encoder=ENCODER, shuffle=False):
    tokenizer = AutoTokenizer.from_pretrained(encoder)

    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}, torch.tensor(labels)

    rows = list(zip(table.text, map(classes.index, table.label), strict=True))
    return DataLoader(rows, batch_size=16, shuffle=shuffle, collate_fn=collate)


def main(path, encoder=ENCODER):
    table = pd.read_csv(path, usecols=["text", "label"], dtype=str, keep_default_na=False)
    table = table[table.label != ""].drop_duplicates("text").sample(frac=1, random_state=0)
    test, train, classes = table[: len(table) // 5], table[len(table) // 5 :], sorted(set(table.label))

    model = TextClassifier(len(classes), encoder)
    trainer = Trainer(max_epochs=25, callbacks=[ParameterSearch()], devices=1)
    trainer.fit(model, loader(train, classes, encoder, shuffle=True))
    return trainer.test(model, loader(test, classes, encoder))


if __name__ == "__main__":
    main(*sys.argv[1:])
