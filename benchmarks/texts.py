"""What the texts' domain costs, in CPU seconds on one thread and in float32. pretrained.py has its accuracy.

    python benchmarks/texts.py [passes labels predict growth megabyte] [--encoder NAME] [--texts 10000]

passes: the search against one forward pass over the training texts. labels: 4,000 against 400. predict:
against SentenceTransformer.encode, which needs the benchmarks extra. growth: ten times the texts to predict.
megabyte: one such text among 100 short ones. Results are added to results/texts.jsonl. Linux only: peak
memory is the kernel's VmHWM.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd
import pytorch_lightning as pl
import records
import torch
from memory import mebibytes, reset_peak
from starting_points import QUIET
from text_draws import ENCODER, TEXTS, Drawn, read

from pstl_lightning import ParameterSearch, TextClassifier, TextDataModule
from pstl_lightning.networks.backbones.texts.published import read_published


def cost(work):
    reset_peak()
    started = time.process_time()
    work()
    return {"seconds": round(time.process_time() - started, 2), "mib": round(mebibytes("VmHWM"))}


def ready(encoder, task, labels=400):
    pl.seed_everything(0, verbose=False)
    module, data = TextClassifier(encoder), Drawn(task, labels)
    module.adapt_to(data)
    return module, data


def search(module, data):
    trainer = pl.Trainer(callbacks=[ParameterSearch()], max_epochs=2, accelerator="cpu", **QUIET)
    return cost(lambda: trainer.fit(module.train(), data))


def predict(module, texts):
    """Reading the file and tokenising count. Loading the model does not."""
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame({"text": texts}).to_csv(path := Path(folder, "new.csv"), index=False)
        trainer = pl.Trainer(accelerator="cpu", **QUIET)
        return cost(lambda: trainer.predict(module, TextDataModule(predict=path)))


def searched(encoder):
    module, data = ready(encoder, "trec")
    search(module, data)
    return module


def new_texts(count):
    texts = read("banking77", "train").text.sample(frac=1, random_state=0).tolist()
    return [texts[at % len(texts)] for at in range(count)]


def passes(encoder, task):
    module, data = ready(encoder, task)
    loader = data.train_dataloader()
    order = loader.dataset.lengths().argsort().tolist()
    by_length = torch.utils.data.DataLoader(loader.dataset, 32, sampler=order, collate_fn=loader.collate_fn)

    @torch.no_grad()
    def forward(batches):
        for inputs, _ in batches:
            module.eval()(**inputs)

    forward([next(iter(loader))])
    return {
        "forward, shuffled": cost(partial(forward, loader)),
        "forward, by length": cost(partial(forward, by_length)),
        "search": search(module, data),
    }


def labels(encoder):
    return {str(count): search(*ready(encoder, "trec", count)) for count in (400, 4000)}


def against_encode(encoder, texts):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(encoder, device="cpu", model_kwargs={"use_kernels": False})
    encode = partial(theirs.encode, new_texts(texts), prompt=read_published(encoder).prefix or None)
    return {"predict": predict(searched(encoder), new_texts(texts)), "encode": cost(encode)}


def growth(encoder, texts):
    module = searched(encoder)
    return {str(count): predict(module, new_texts(count)) for count in (texts, 10 * texts)}


def megabyte(encoder):
    module, short = searched(encoder), new_texts(100)
    long = " ".join(new_texts(20_000))[: 2**20]
    return {"without": predict(module, short), "with": predict(module, [*short[:50], long, *short[50:]])}


if __name__ == "__main__":
    parts = {
        "passes": passes,
        "labels": labels,
        "predict": against_encode,
        "growth": growth,
        "megabyte": megabyte,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="part")
    parser.add_argument("--encoder", default=ENCODER)
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--results", type=Path, default=records.RESULTS / "texts.jsonl")
    given = parser.parse_args()
    torch.set_num_threads(1)
    sized = [{"texts": given.texts}]
    cases = {"passes": [{"task": task} for task in TEXTS], "predict": sized, "growth": sized}
    for part in given.parts:
        for options in cases.get(part, [{}]):
            case = {"part": part, "encoder": given.encoder, **options}
            records.record(given.results, case, partial(parts[part], given.encoder, **options))
            print(
                json.dumps([line for line in records.read(given.results) if case.items() <= line.items()][-1])
            )
