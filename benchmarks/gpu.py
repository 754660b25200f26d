"""The search against fine-tuning on a GPU: ResNet-50 and ViT-B on EuroSAT, at 224 pixels in bf16.

    python benchmarks/gpu.py [--backbones ...] [--methods ...] [--seeds 3] [fit options]

Seconds are by the clock, so leave the machine idle. An untimed run first loads the GPU's libraries.
"""

import argparse
from itertools import product

import pandas as pd
import records
import torch
from pretrained import task_options

BACKBONES = ["timm/resnet50.a1_in1k", "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"]


def measure(backbone, method, seed, more):
    options = [*task_options("eurosat", 400, backbone, 224), "--trainer.precision=bf16-mixed", *more]
    torch.cuda.reset_peak_memory_stats()
    [run] = records.runs(
        ["fit", *options, "--trainer.accelerator=cuda", f"--method={method}", f"--seed_everything={seed}"]
    )
    return {"score": run["test_full"], "seconds": run["seconds"], "peak": torch.cuda.max_memory_allocated()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--methods", nargs="+", default=["search", "linear_probe", "finetune"])
    parser.add_argument("--seeds", type=int, default=3)
    given, more = parser.parse_known_args()
    rows = [["Network", "Method", "Accuracy", "Each seed", "Seconds", "Peak GiB"]]
    for backbone, method in product(given.backbones, given.methods):
        measure(backbone, method, given.seeds, [*more, "--trainer.max_epochs=1"])
        runs = pd.DataFrame(measure(backbone, method, seed, more) for seed in range(given.seeds))
        scores = records.spread(runs.score), " ".join(f"{100 * score:.1f}" for score in runs.score)
        rows.append(
            [backbone, method, *scores, f"{runs.seconds.mean():.2f}", f"{runs.peak.max() / 2**30:.1f}"]
        )
        records.show(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
