"""Time and peak memory from a simulated methylation CSV to principal components, a fresh process per size.

python benchmarks/health_reading.py [--cpgs 18700 187000] [--layout rows|columns]
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pstl_lightning.files import atomic_write, write_csv

SUBJECTS = 440


def simulate(folder: Path, cpgs: int, layout: str) -> None:
    """Write betas with five decimals and 20 hidden factors, and outcomes that follow the factors."""
    random = np.random.default_rng(0)
    subjects = [f"S{at:04d}" for at in range(SUBJECTS)]
    names = [f"cg{at:08d}" for at in range(cpgs)]
    factors = random.standard_normal((20, SUBJECTS), dtype=np.float32)
    weights = 0.15 * random.standard_normal((cpgs, 20), dtype=np.float32)
    levels = 2 * random.standard_normal(cpgs, dtype=np.float32)
    outcomes = random.standard_normal((44, 20)) @ factors + 3 * random.standard_normal((44, SUBJECTS))
    columns = {f"outcome_{at}": row.round(4).tolist() for at, row in enumerate(outcomes)}
    write_csv(folder / "outcomes.csv", {"sample_id": subjects} | columns)

    spellings = np.array([b",0.%05d" % value for value in range(100_000)])
    rows, header = (names, subjects) if layout == "rows" else (subjects, names)
    with atomic_write(folder / "methylation.csv") as partial, partial.open("wb") as file:
        file.write(",".join(["id", *header]).encode() + b"\n")
        for at, name in enumerate(rows):
            logits = (
                levels[at] + weights[at] @ factors if layout == "rows" else levels + weights @ factors[:, at]
            )
            betas = 1 / (1 + np.exp(-logits - 0.4 * random.standard_normal(len(header), dtype=np.float32)))
            file.write(name.encode() + spellings[(betas * 99_999).astype(int)].tobytes() + b"\n")


def peak_gigabytes() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def measure(folder: Path) -> dict[str, float]:
    """Read, join, split, fit the components and project every subject. Imports are not timed."""
    from pstl_lightning.datamodules.health.datamodule import HealthDataModule

    wall, cpu = time.perf_counter(), time.process_time()
    data = HealthDataModule(str(folder / "methylation.csv"), str(folder / "outcomes.csv"))
    data.setup("fit")
    read = time.perf_counter() - wall
    inputs, _ = data.arrays("training")
    return {
        "components": inputs.shape[1],
        "reading_seconds": read,
        "seconds": time.perf_counter() - wall,
        "cpu_seconds": time.process_time() - cpu,
        "peak_gigabytes": peak_gigabytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpgs", type=int, nargs="+", default=[18_700, 187_000])
    parser.add_argument("--layout", choices=["rows", "columns"], default="rows", help="Where the CpGs are.")
    parser.add_argument("--output", type=Path, default=Path("runs/health_reading"), help="Keeps the files.")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    first = None
    for cpgs in options.cpgs:
        folder = options.output / f"{cpgs}_{options.layout}"
        if not (folder / "methylation.csv").exists():
            simulate(folder, cpgs, options.layout)
        command = [sys.executable, __file__, "--measure", str(folder)]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{cpgs:,} CpGs:", ", ".join(f"{name} {value:.3g}" for name, value in found.items()))
        if first:
            growth = (f"{name} {found[name] / first[name]:.1f}x" for name in list(found)[2:])
            print(f"  {cpgs / options.cpgs[0]:g}x the CpGs:", ", ".join(growth))
        first = first or found


if __name__ == "__main__":
    main()
