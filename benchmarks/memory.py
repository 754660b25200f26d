"""Peak memory of a search on all of MNIST.

    python benchmarks/memory.py [Greedy Subspace]

Each case runs in a process of its own, on the CPU. Linux only: the peak is the kernel's VmHWM.
"""

import re
import subprocess
import sys
from pathlib import Path

CASES = ["Greedy", "Subspace"]


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    """Start measuring the peak anew, and return the MiB in use."""
    Path("/proc/self/clear_refs").write_text("5")
    return mebibytes("VmRSS")


def measure(case):
    import pytorch_lightning as pl
    from starting_points import QUIET, cifarnet

    from pstl_lightning import Greedy, MNISTDataModule, ParameterSearch, Subspace

    module, data = cifarnet(MNISTDataModule(split="enough"))
    # A search's caches are full after its first generation.
    search = ParameterSearch(Greedy() if case == "Greedy" else Subspace())
    trainer = pl.Trainer(
        max_epochs=2, callbacks=[search], accelerator="cpu", check_val_every_n_epoch=2, **QUIET
    )
    trainer.fit(module, data)
    print(f"{case}: peak {mebibytes('VmHWM'):.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
