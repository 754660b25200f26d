"""SetFit on the encoder and draws of pretrained.py, whose tables then show it. Needs the benchmarks extra.

    python benchmarks/setfit_text.py [--tasks trec sst2] [--seeds 0]

The settings are those of its paper (Tunstall et al., 2022): one epoch of 20 pairs of each kind per text, and
then logistic regression. It trains on the validation texts too, since it has nothing to select. Its texts
have the encoder's prefix, as ours do.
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
from pytorch_lightning import seed_everything
from setfit import SetFitModel, Trainer, TrainingArguments
from text_draws import ENCODER, TEXTS, draw, read

from pstl_lightning.networks.backbones.texts.published import read_published

LABELS = 400


def measure(task, seed, encoder):
    seed_everything(seed)
    labelled, test = draw(task, LABELS, seed), read(task, "test")
    codes, classes = pd.factorize(labelled.label, sort=True)
    prefix = read_published(encoder).prefix
    model = SetFitModel.from_pretrained(encoder, model_kwargs={"use_kernels": False})
    train = Dataset.from_dict({"text": list(prefix + labelled.text), "label": codes.tolist()})
    with tempfile.TemporaryDirectory() as folder:
        options = TrainingArguments(
            folder, num_iterations=20, seed=seed, report_to="none", save_strategy="no"
        )
        started = time.process_time()
        # As the other methods get. A cache of cast weights would outlive the optimizer's steps.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            Trainer(model, options, train).train()
        seconds = time.process_time() - started
    predicted = [classes[int(index)] for index in model.predict(list(prefix + test.text))]
    return {"score": round((test.label == predicted).mean(), 4), "seconds": round(seconds, 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TEXTS, default=["trec", "sst2"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--results", type=Path, default=records.RESULTS / "pretrained.jsonl")
    given = parser.parse_args()
    setting = {"method": "setfit", "labels": LABELS, "backbone": given.encoder, "precision": "bf16-mixed"}
    for seed, task in product(given.seeds, given.tasks):
        case = {"task": task, "seed": seed, **setting}
        records.record(given.results, case, partial(measure, task, seed, given.encoder))
