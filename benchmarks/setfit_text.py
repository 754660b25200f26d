"""SetFit on the encoder and splits of pretrained.py, whose tables then show it. Needs the benchmarks extra.

    python benchmarks/setfit_text.py [--tasks trec sst2] [--seeds 0]

The settings are those of its paper (Tunstall et al., 2022): one epoch of 20 pairs of each kind per text, and
then logistic regression. It trains on the validation texts too, since it has nothing to select.
"""

import argparse
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import records
import torch
from datasets import Dataset
from pretrained import PIXELS, RESNET, TEXTS
from pytorch_lightning import seed_everything
from setfit import SetFitModel, Trainer, TrainingArguments
from text_task import TextData, texts


def measure(task, seed):
    seed_everything(seed)
    data, model = TextData(task), SetFitModel.from_pretrained(texts.ENCODER)
    labelled = pd.concat([data.train, data.val])
    train = Dataset.from_dict(
        {"text": list(labelled.text), "label": list(map(data.classes.index, labelled.label))}
    )
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder, num_iterations=20, seed=seed, report_to="none", save_strategy="no"
        )
        started = time.process_time()
        # As the other methods get. A cache of cast weights would outlive the optimizer's steps.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            Trainer(model, options, train).train()
        seconds = time.process_time() - started
    predicted = [data.classes[index] for index in model.predict(list(data.test.text))]
    return {"score": round((data.test.label == predicted).mean(), 4), "seconds": round(seconds, 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TEXTS, default=["trec", "sst2"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--results", type=Path, default=records.RESULTS / "pretrained.jsonl")
    given = parser.parse_args()
    setting = {
        "method": "setfit",
        "labels": 400,
        "backbone": RESNET,
        "pixels": PIXELS,
        "precision": "bf16-mixed",
    }
    for seed, task in product(given.seeds, given.tasks):
        records.record(given.results, {"task": task, "seed": seed, **setting}, partial(measure, task, seed))
