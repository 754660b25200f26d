"""Keeps a benchmark's results beside the code and options that made them, so that no others reuse them."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pandas as pd

from pstl_lightning import cli
from pstl_lightning.transfer.comparison import Estimate

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
CODE = ["pstl_lightning", "configs", "examples", "benchmarks/*.py"]


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:7]


@cache
def commit():
    """Return the last commit that changed the code, plus a digest of any changes since."""
    untracked = _git("ls-files", "--others", "--exclude-standard", "--", *CODE).splitlines()
    changes = _git("diff", "HEAD", "--", *CODE) + "".join((ROOT / name).read_text() for name in untracked)
    return _git("log", "-1", "--format=%h", "--", *CODE) + (f"+{_digest(changes)}" if changes else "")


def run_folder(output, options=()):
    """Return the folder under ``output`` that belongs to this code and these options."""
    return output / (commit() + (f"-{_digest(' '.join(map(str, options)))}" if options else ""))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def record(path, case, measure):
    """Add ``case`` and what ``measure()`` returns to a file of JSON lines, unless this code already has."""
    case = case | {"commit": commit()}
    if not any(case.items() <= line.items() for line in read(path)):
        line = json.dumps(case | measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            print(line, file=file)


def newest(path, *keys):
    """Return a table of the newest result for each value of the ``keys``."""
    return pd.DataFrame(read(path)).drop_duplicates(list(keys), keep="last")


def spread(values, sign=""):
    """Write the mean over seeds in percent, with its 95% interval. Say if any seed is missing."""
    found = Estimate.of(list(100 * values.dropna()))
    if found.mean is None:
        return ""
    text = f"{found.mean:{sign}.1f}" + ("" if found.margin is None else f" ± {found.margin:.1f}")
    return text if values.notna().all() else f"{text} ({values.count()} of {len(values)} seeds)"


def show(title, rows):
    """Print a Markdown table, whose first row is its header."""
    print(f"\n{title}\n")
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(f"| {' | '.join(row)} |")


def runs(arguments):
    """Return the runs of a `fit` or `compare` in this process, and keep none of its files."""
    with tempfile.TemporaryDirectory() as folder:
        cli.main([*arguments, f"--output={folder}", "--trainer.enable_checkpointing=false"])
        # Lightning can exit with 0 when it is stopped, and then there are no results to read.
        return json.loads(Path(folder, "results.json").read_text())["runs"]


def command(arguments, threads=2, root=ROOT):
    """Run a command in a new process. Return its seconds by the clock, its peak GiB and any runs."""
    settings = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    with tempfile.TemporaryDirectory() as folder:
        trains = arguments[0] in ("fit", "compare") and not any("--output" in it for it in arguments)
        line = [sys.executable, "-m", "pstl_lightning", *arguments, *[f"--output={folder}"] * trains]
        started = time.perf_counter()
        process = subprocess.Popen(line, stdout=sys.stderr, env=os.environ | settings, cwd=root)
        _, status, usage = os.wait4(process.pid, 0)
        found = {"seconds": round(time.perf_counter() - started, 2), "gib": round(usage.ru_maxrss / 2**20, 2)}
        if status:
            raise SystemExit(f"This failed: {' '.join(arguments)}")
        return found | (
            {"runs": json.loads(Path(folder, "results.json").read_text())["runs"]} if trains else {}
        )


def fit(options):
    """Return the scores of one `fit`. Its time is in CPU seconds, which other work disturbs least."""
    cpu, wall = time.process_time(), time.perf_counter()
    [result] = runs(["fit", *options])
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    found = {"score": result["test_full"], "ece": result.get("ece"), "seconds": result["seconds"] * share}
    return {name: round(value, 4) for name, value in found.items() if value is not None}
