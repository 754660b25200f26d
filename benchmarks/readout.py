"""The readout beside its main case, and what it costs against an earlier release.

    python benchmarks/readout.py [losses photographs tokens]
    python benchmarks/readout.py costs --released DIR

losses: its share of the fall in test loss that Adam gets, on the tests' small network. photographs: five of
each object against one. tokens: a head with an output per token against a probe, on WNUT-17. costs: the
search's CPU seconds, best of five, and the process's peak memory, beside those of the checkout in DIR.
"""

import argparse
import inspect
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import records

CONFIGS = [
    *(f"images/{pair}" for pair in ("mnist_usps", "usps_mnist", "cifar10_stl10", "stl10_cifar10")),
    "health/tcga_brca",
    "health/gse74193_brain",
]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def losses():
    from pstl_lightning import add_taps

    sys.path.append(str(records.ROOT))
    from tests.search.readout.test_losses import LOSSES, adam_s_fall, network, readout_s_fall

    rows = [["Loss", "mean", "sum", "per sample", "mean, no taps and 11 layers"]]
    for name, (outputs, *_) in LOSSES.items():
        falls = [readout_s_fall(name, how, add_taps(network(outputs))) for how in ("mean", "sum", "none")]
        shares = [*np.divide(falls, adam_s_fall(name))]
        shares.append(readout_s_fall(name, "mean", network(outputs, 9)) / adam_s_fall(name, 9))
        rows.append([name, *(f"{100 * share:.0f}" for share in shares)])
    records.show("The readout's fall in test loss, in percent of Adam's", rows)


def photographs():
    """Ten STL-10 pictures a class stand for objects. A photograph of one is another crop and exposure."""
    import pandas as pd
    from pretrained import RESNET

    from pstl_lightning.files import find_data

    pool, test = (np.load(find_data(f"images/stl10-{part}.npz", "data")) for part in ("train", "test"))

    def shoot(path, pictures, objects, random):
        pixels, side = pictures["images"], 7 * pictures["images"].shape[1] // 8
        corners = random.integers(0, pixels.shape[1] - side + 1, (len(objects), 2))
        crops = np.stack(
            [pixels[at, y : y + side, x : x + side] for at, (y, x) in zip(objects, corners, strict=True)]
        )
        exposed = (crops * random.uniform(0.8, 1, (len(objects), 1, 1, 1))).astype("u1")
        np.savez(
            path,
            images=exposed,
            labels=pictures["labels"][objects],
            object=objects + 10**6 * (pictures is test),
        )

    found = []
    with tempfile.TemporaryDirectory() as folder:
        shoot(f"{folder}/test.npz", test, np.arange(2000), np.random.default_rng(0))
        for seed, shots in [(seed, shots) for seed in range(5) for shots in (1, 5)]:
            random = np.random.default_rng(seed)
            objects = [
                random.choice(np.flatnonzero(pool["labels"] == label), 10, False) for label in range(10)
            ]
            shoot(f"{folder}/train.npz", pool, np.repeat(np.concatenate(objects), shots), random)
            options = ["--model=ImageClassifier", f"--model.backbone={RESNET}", "--model.image_size=48"]
            options += ["--data=ArrayDataModule", "--data.group=object", "--data.split=enough"]
            options += [f"--data.{part}={folder}/{part}.npz" for part in ("train", "test")]
            found.append({"shots": shots, **records.fit([*options, f"--seed_everything={seed}"])})
    rows = [
        [str(shots), records.spread(own.score), f"{own.ece.mean():.3f}", f"{own.ece.max():.3f}"]
        for shots, own in pd.DataFrame(found).groupby("shots")
    ]
    records.show(
        "Five seeds", [["Photographs an object", "Accuracy", "Calibration error", "at worst"], *rows]
    )


def tokens(sentences=400):
    """A word is tagged at its first piece, with its kind of entity or none."""
    import pandas as pd
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    from pstl_lightning import Readout, add_taps
    from pstl_lightning.files import find_data
    from pstl_lightning.search import Problem

    pool, test = (
        pd.read_json(find_data(f"text/wnut17/{part}.jsonl", "data"), lines=True) for part in ("train", "test")
    )
    kinds = sorted({tag[2:] for tags in pool.tags for tag in tags})
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)

    def batches(table):
        for start in range(0, len(table), 16):
            part = table[start : start + 16]
            batch = tokenizer(list(part.tokens), is_split_into_words=True, padding=True, return_tensors="pt")
            labels = torch.full_like(batch.input_ids, -100)
            for row, tags in enumerate(part.tags):
                for place, word in reversed(list(enumerate(words := batch.word_ids(row)))):
                    if word is not None and words[place - 1] != word:
                        labels[row, place] = kinds.index(tags[word][2:])
            yield {**batch, "labels": labels}

    @torch.no_grad()
    def by_word(network, data, name):
        outputs = [
            getattr(network(**{k: own[k] for k in ("input_ids", "attention_mask")}), name) for own in data
        ]
        return torch.cat([found[own["labels"] >= 0] for found, own in zip(outputs, data, strict=True)])

    def labels_of(data):
        return torch.cat([own["labels"][own["labels"] >= 0] for own in data])

    def load():
        load = AutoModelForTokenClassification.from_pretrained
        return load(ENCODER, num_labels=len(kinds), use_kernels=False).eval()

    def score(truth, predicted):
        return f1_score(truth, predicted, labels=range(1, len(kinds)), average="micro")

    held_out, encoder = list(batches(test)), load().bert
    new, truth = by_word(encoder, held_out, "last_hidden_state"), labels_of(held_out)
    found = []
    for seed in range(3):
        train = list(batches(pool.sample(sentences, random_state=seed)))
        known, labels = by_word(encoder, train, "last_hidden_state"), labels_of(train)
        cut = 4 * len(labels) // 5
        probes = [
            LogisticRegression(C=c, max_iter=300).fit(known[:cut], labels[:cut]) for c in (0.01, 0.1, 1, 10)
        ]
        best = max(probes, key=lambda own: score(labels[cut:], own.predict(known[cut:])))
        scores = {"a probe, tuned for F1": score(truth, best.fit(known, labels).predict(new))}
        for name, network in (("the search", load()), ("the search, with taps", add_taps(load()))):
            problem = Problem(
                network, lambda batch, _, own=network: own(**batch).loss, lambda _, own=train: own
            )
            with problem.scoring():
                Readout().start(problem).advance(0)
            scores[name] = score(truth, by_word(network, held_out, "logits").argmax(1))
        found.append(scores)
    rows = [[name, records.spread(values)] for name, values in pd.DataFrame(found).items()]
    records.show(f"F1 over the words of entities, {sentences} sentences, 3 seeds", [["Method", "F1"], *rows])


def time_search(case):
    """Print the cost of a case in the checkout that is imported. A fit repeats its search, and stops."""
    from pretrained import task_options

    from pstl_lightning.transfer.stages import Stage

    def repeated(stage, search=Stage._search):
        seconds = []
        for _ in range(5):
            started = time.process_time()
            search(stage)
            seconds.append(time.process_time() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(json.dumps({"seconds": round(min(seconds), 3), "mib": round(peak)}), flush=True)
        raise SystemExit

    Stage._search = repeated
    # Release 0.2.0 has no other encoder.
    encoder = {"encoder": ENCODER} if "encoder" in inspect.signature(task_options).parameters else {}
    pretrained = [*task_options(case, 400, **encoder), "--trainer.precision=bf16-mixed"]
    records.runs(
        ["fit", *([f"--config=configs/{case}.yaml"] if case in CONFIGS else pretrained), "--method=search"]
    )


def costs(released):
    from pretrained import IMAGES, TEXTS

    def measure(case):
        """Both run at once, so that they meet the same load."""
        started = {
            name: subprocess.Popen(
                [sys.executable, "-P", __file__, "--time", case],
                stdout=subprocess.PIPE,
                cwd=root,
                env=os.environ
                | {"PYTHONPATH": f"{root}{os.pathsep}{root}/benchmarks", "OMP_NUM_THREADS": "1"},
            )
            for name, root in (("now", records.ROOT), ("released", released.resolve()))
        }
        found = {name: process.communicate()[0].splitlines() for name, process in started.items()}
        return {
            name: json.loads(next(own for own in lines if own[:1] == b"{")) for name, lines in found.items()
        }

    path = records.RESULTS / "readout_costs.jsonl"
    for case in [*IMAGES, *TEXTS, *CONFIGS]:
        records.record(path, {"case": case}, partial(measure, case))
    rows = [["Case", "CPU seconds", "against the release", "peak MiB", "against the release"]]
    for line in records.newest(path, "case").itertuples():
        cells = [
            (f"{line.now[key]:g}", f"{line.now[key] / line.released[key]:.2f}") for key in ("seconds", "mib")
        ]
        rows.append([line.case, *cells[0], *cells[1]])
    records.show("The search, best of five", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["losses", "photographs", "tokens"], metavar="part")
    parser.add_argument("--released", type=Path, help="a checkout of the release")
    parser.add_argument("--time", help=argparse.SUPPRESS)
    given = parser.parse_args()
    parts = {
        "losses": losses,
        "photographs": photographs,
        "tokens": tokens,
        "costs": partial(costs, given.released),
    }
    if given.time:
        time_search(given.time)
    else:
        for name in given.parts:
            parts[name]()
