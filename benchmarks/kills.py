"""Kill a fit with SIGKILL at seeded moments, resume it, and compare its weights with an uninterrupted run's.

python benchmarks/kills.py [--kills 30] [OPTIONS OF fit]
"""

import argparse
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from pstl_lightning import cli
from pstl_lightning.callbacks import history

SMALL_QUICKSTART = [
    "--source.train_size=100",
    "--data.train_size=50",
    "--trainer.max_epochs=4",
    "--stages.source.max_epochs=8",
    "--search.samples=200",
    "--search.generations=10",
]

# Children fork from a server that has imported everything, which spares each of them seconds.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "pstl_lightning.transfer.experiment",
        "pstl_lightning.transfer.config.parser",
        "sklearn.datasets",
        "matplotlib.figure",
    ]
)


@dataclass(frozen=True)
class Outcome:
    stage: str
    from_checkpoint: bool
    same: bool


def _fit(args: list[str]) -> None:
    # Save after every epoch, so that kills also land inside a write.
    history.SHORTEST_GAP, history.SAVING_SHARE = 0, float("inf")
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    cli.main(args)


def _run(args: list[str], folder: Path, kill_after: float | None = None) -> float | None:
    """Return the seconds from claiming ``folder`` to the end, or None if the kill came first."""
    process = _PROCESSES.Process(target=_fit, args=([*args, f"--output={folder}", "--resume=true"],))
    process.start()
    while process.is_alive() and not (folder / "run.json").exists():
        time.sleep(0.002)
    started = time.perf_counter()
    process.join(kill_after)
    process.kill()
    process.join()
    if kill_after is not None and process.exitcode == -9:
        return None
    if process.exitcode:
        raise RuntimeError(f"The run in {folder} failed with exit code {process.exitcode}.")
    return time.perf_counter() - started


def _weights(folder: Path) -> dict[tuple[Path, str], bytes]:
    return {
        (path.relative_to(folder), name): tensor.numpy().tobytes()
        for path in folder.rglob("model.ckpt")
        for name, tensor in torch.load(path, weights_only=True)["state_dict"].items()
    }


def _stage_reached(folder: Path) -> str:
    stages = [name for name in ("source", "search", "target") if not any(folder.rglob(f"{name}/stage.json"))]
    return stages[0] if stages else "scoring"


def kill_and_resume(args: list[str], folder: Path, kills: int, seed: int = 0) -> Iterator[Outcome]:
    """Yield an outcome for each of ``kills`` runs, killed at moments spread over the run's length."""
    seconds = _run(args, folder / "whole")
    expected = _weights(folder / "whole")
    assert seconds and expected
    moments = random.Random(seed)
    for kill in range(kills):
        place, moment = folder / "killed", seconds * (kill + moments.random()) / kills
        while _run(args, place, moment) is not None:
            # This run was faster than the first, and ended before its kill.
            shutil.rmtree(place)
            moment *= 0.8
        stage, from_checkpoint = _stage_reached(place), any(place.rglob("last.ckpt"))
        _run(args, place)
        yield Outcome(stage, from_checkpoint, _weights(place) == expected)
        shutil.rmtree(place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    options, args = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes = list(kill_and_resume(["fit", *(args or SMALL_QUICKSTART)], Path(folder), options.kills))
    same = sum(outcome.same for outcome in outcomes)
    print("killed in:", dict(Counter(outcome.stage for outcome in outcomes)))
    print("resumed in the middle of a stage:", sum(outcome.from_checkpoint for outcome in outcomes))
    print(f"every stage's weights equal the uninterrupted run's, bit for bit: {same} of {len(outcomes)}")
    sys.exit(same != len(outcomes))


if __name__ == "__main__":
    main()
