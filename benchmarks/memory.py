"""Peak memory: of a search on all of MNIST, and of ResNet-18's search against its fine-tuning.

    python benchmarks/memory.py [mnist-Greedy mnist-Subspace resnet18-search resnet18-finetune]

Each case runs in a process of its own, on the CPU. Linux only: the peak is the kernel's VmHWM.
"""

import re
import subprocess
import sys
from pathlib import Path

CASES = ["mnist-Greedy", "mnist-Subspace", "resnet18-search", "resnet18-finetune"]


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case):
    import pytorch_lightning as pl
    from starting_points import QUIET, cifarnet, resnet18, timed

    from pstl_lightning import Greedy, MNISTDataModule, ParameterSearch, Subspace

    module, data = resnet18(96) if case.startswith("resnet18") else cifarnet(MNISTDataModule(split="enough"))
    # A search's caches are full after its first generation, and Adam's after its first step.
    strategy = {"mnist-Greedy": Greedy(2), "resnet18-finetune": None}.get(case, Subspace(generations=2))
    callbacks, epochs = ([ParameterSearch(strategy)], strategy.generations) if strategy else ([], 2)
    trainer = pl.Trainer(
        max_epochs=epochs, callbacks=callbacks, accelerator="cpu", check_val_every_n_epoch=epochs, **QUIET
    )
    loading, loaded = mebibytes("VmHWM"), mebibytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    seconds = timed(lambda: trainer.fit(module, data))
    peak = mebibytes("VmHWM")
    above = f"{peak - loaded:.0f} MiB above the loaded model and data"
    print(f"{case}: peak {max(peak, loading):.0f} MiB, {above}; {seconds:.0f} s")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
