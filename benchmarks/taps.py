"""What a search of taps costs, through the callback in a stock Trainer, in float32 with a thread a process.

    python benchmarks/taps.py [passes memory labels ranks int8]

passes: against one plain forward pass. memory: against fine-tuning. labels: 4,000 against 400. ranks: two
against one, also as two nodes. int8: a quantised encoder against its float twin. Each case runs in a process
of its own. Time it on an idle machine. Linux only: peak memory is the kernel's VmHWM.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from functools import cache
from statistics import fmean

from records import show

PAIR = ["stl10", "sst2"]


def build(task, labels, int8):
    import torch
    from pretrained import PIXELS, RESNET, TEXTS
    from starting_points import ready
    from text_draws import Drawn

    from pstl_lightning import (
        ImageClassifier,
        ImageFolderDataModule,
        STL10DataModule,
        TextClassifier,
        add_taps,
    )

    if task in TEXTS:
        module, data = TextClassifier(taps=not int8), Drawn(task, labels)
        data.sizes = replace(data.sizes, test_size=None)
        module.adapt_to(data)
        if int8:
            network = module.network.eval()
            network.encoder = torch.ao.quantization.quantize_dynamic(network.encoder, {torch.nn.Linear})
            add_taps(network)
        return module, data
    options = {"train_size": labels, "flip": True, "test_size": 400}
    data = (
        STL10DataModule(**options) if task == "stl10" else ImageFolderDataModule(f"images/{task}", **options)
    )
    module = ImageClassifier(RESNET, image_size=PIXELS)
    module.adapt_to(ready(data))
    return module, data


def measure(work, task, labels=400, seed=0, int8=False, devices=1, nodes=1, scored=0):
    """``scored`` is the number of test batches, or their share."""
    import pytorch_lightning as pl
    import torch
    from memory import mebibytes, reset_peak
    from starting_points import QUIET, timed

    from pstl_lightning import ParameterSearch

    @torch.no_grad()
    def forward():
        for inputs, _ in data.train_dataloader():
            module(**inputs) if isinstance(inputs, dict) else module(inputs)

    pl.seed_everything(seed, verbose=False)
    module, data = build(task, labels, int8)
    options = QUIET | {"accelerator": "cpu", "devices": devices, "num_nodes": nodes, "max_epochs": 2}
    options["use_distributed_sampler"] = False  # Or the test set would be padded to an even size.
    callbacks = [ParameterSearch()] * (work == "search")
    trainer = pl.Trainer(callbacks=callbacks, **options)
    if devices * nodes > 1:  # Starting the ranks is not the search's time.
        trainer.strategy.setup_environment()
        trainer.strategy.barrier()
    module.train(work != "forward")
    loaded = reset_peak()
    seconds = timed(forward if work == "forward" else lambda: trainer.fit(module, data))
    found = {"seconds": seconds, "peak": mebibytes("VmHWM"), "above": mebibytes("VmHWM") - loaded}
    if scored:
        trainer.limit_test_batches = scored
        found["score"] = trainer.test(module, data, verbose=False)[0]["test_accuracy"]
    return found


@cache
def case(work, task, **options):
    """Measure in new processes: one, or under torchrun one per device or node."""
    devices, nodes = options.get("devices", 1), options.get("nodes", 1)
    script = [__file__, "--measure", json.dumps({"work": work, "task": task, **options})]
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = ["-m", "torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={devices}", *place]
    launchers = [[*torchrun, f"--node-rank={node}"] for node in range(nodes)] if devices * nodes > 1 else [[]]
    settings = {"env": os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    started = [
        subprocess.Popen([sys.executable, *launcher, *script], stdout=subprocess.PIPE, **settings)
        for launcher in launchers
    ]
    outputs = [process.communicate()[0] for process in started]
    if any(process.returncode for process in started):
        raise SystemExit(f"{work} on {task} failed.")
    return json.loads(outputs[0].splitlines()[-1])


def ratio_row(label, key, one, other, digits=1):
    return [label, f"{one[key]:.{digits}f}", f"{other[key]:.{digits}f}", f"{one[key] / other[key]:.2f}"]


def passes():
    tasks = ["eurosat", "stl10", "trec", "sst2", "banking77"]
    rows = [ratio_row(task, "seconds", case("search", task), case("forward", task), 2) for task in tasks]
    show("Seconds", [["Task", "search", "forward pass", "ratio"], *rows])


def memory():
    rows = [ratio_row(task, "above", case("search", task), case("finetune", task), 0) for task in PAIR]
    show("Peak MiB above the loaded model and data", [["Task", "search", "finetune", "ratio"], *rows])


def labels():
    rows = [["Task", "4,000 labels", "400 labels", "ratio", "peak MiB in all"]]
    for task in PAIR:
        many = case("search", task, labels=4000)
        rows.append([*ratio_row(task, "seconds", many, case("search", task)), f"{many['peak']:.0f}"])
    show("Seconds", rows)


def ranks():
    rows = [["Task", "one rank", "two", "speed-up", "accuracy, one", "two"]]
    for task in PAIR:
        one = case("search", task, scored=13, tries=3)
        for kind in ("devices", "nodes"):
            two = case("search", task, scored=13, tries=3, **{kind: 2})
            scores = [f"{100 * own['score']:.2f}" for own in (one, two)]
            rows.append([*ratio_row(f"{task}, {kind}", "seconds", one, two, 2), *scores])
    show("Seconds, the best of three", rows)


def int8():
    rows = [["Task", "float", "int8"]]
    for task in ("trec", "subj"):
        found = [[case("search", task, seed=s, int8=q, scored=1.0) for s in range(3)] for q in (False, True)]
        rows.append([task, *(f"{100 * fmean(own['score'] for own in seeds):.1f}" for seeds in found)])
    show("Accuracy, mean of 3 seeds", rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (passes, memory, labels, ranks, int8)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="part")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        tries = [measure(**given.measure) for _ in range(given.measure.pop("tries", 1))]
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(min(tries, key=lambda found: found["seconds"])))
    else:
        for name in given.parts:
            parts[name]()
