"""CPU seconds from a table of labels and its images to a split, a fresh process per size.

python benchmarks/label_tables.py [--images 10000 100000]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from pstl_lightning.files import write_csv


def simulate(folder: Path, count: int) -> None:
    """Write small pictures of noise, four for each patient, and their table with a column of splits."""
    pixels = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    files = [f"images/part{at // 1000}/{at}.png" for at in range(count)]
    for file, picture in zip(files, pixels, strict=True):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / file)
    columns = {
        "id": range(1, count + 1),
        "file": files,
        "label": [f"class {at % 10}" for at in range(count)],
        "patient": [f"P{at // 4}" for at in range(count)],
        "split": ["test" if at // 4 % 5 == 0 else "train" for at in range(count)],
    }
    write_csv(folder / "labels.csv", columns)


def measure(folder: Path) -> dict[str, float]:
    """Match the table to the files, then decode, group and split them. Imports are not timed."""
    from pstl_lightning import ImageFolderDataModule

    start = time.process_time()
    ImageFolderDataModule(folder).read_unlabelled()
    table = time.process_time() - start
    start = time.process_time()
    ImageFolderDataModule(folder, split="enough").setup("fit")
    return {"table": table, "whole setup": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--output", type=Path, default=Path("runs/label_tables"), help="Keeps the files.")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    smallest: dict[str, float] = {}
    for count in sorted(arguments.images):
        folder = arguments.output / str(count)
        if not (folder / "labels.csv").exists():
            simulate(folder, count)
        output = subprocess.check_output([sys.executable, __file__, "--measure", str(folder)], text=True)
        seconds = json.loads(output.splitlines()[-1])
        smallest = smallest or seconds
        steps = (f"{step} {it:.1f} s ({it / smallest[step]:.1f}x)" for step, it in seconds.items())
        print(f"{count:,} images: {', '.join(steps)}", flush=True)


if __name__ == "__main__":
    main()
