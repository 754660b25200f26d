"""The thesis's five methods with its own policy, from ariane to ariane133, and its Figure 5.1.

    python benchmarks/thesis_policy.py [--episodes 1200] [--jobs 2] [--output FOLDER] [fit options]

The source and each method get the same episodes. The default budget takes about two core-hours without a GPU.
Run it again to resume.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import records

from pstl_lightning.placement.io.pictures import draw_curves

METHODS = ["scratch", "zero_shot", "finetune", "search", "pstl"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=1200)
    parser.add_argument("--jobs", type=int, default=2, help="how many methods run at once")
    parser.add_argument("--output", type=Path, default=Path("runs/thesis_policy"))
    given, more = parser.parse_known_args()

    def fit(name, *options):
        folder = given.output / name
        line = [
            sys.executable,
            "-m",
            "pstl_lightning",
            "fit",
            f"--config={records.ROOT}/configs/chips/thesis.yaml",
        ]
        line += [f"--model.episodes={given.episodes}", f"--model.source_episodes={given.episodes}"]
        line += ["--search.scale_output=false", f"--output={folder}", f"--resume={folder.exists()}".lower()]
        subprocess.run([*line, *more, *options], check=True, stdout=sys.stderr)
        [run] = json.loads((folder / "results.json").read_text())["runs"]
        return run | {"curve": pd.read_csv(next((folder / run["folder"]).glob("*_episodes.csv")))}

    with ThreadPoolExecutor(given.jobs) as pool:
        runs = {"scratch": pool.submit(fit, "scratch", "--method=scratch")}
        source = fit("source", "--method=zero_shot", "--model.episodes=16")["stages"]["source"]
        weights = f"--source_weights={(given.output / 'source' / source / 'model.ckpt').resolve()}"
        runs |= {method: pool.submit(fit, method, f"--method={method}", weights) for method in METHODS[1:]}
    runs = {method: run.result() for method, run in runs.items()}
    early = [count for count in (50, 200, 900) if count < given.episodes]
    rows = [["Method", *map(str, early), str(given.episodes), "Dead ends"]]
    for method, run in runs.items():
        curve = run["curve"]
        costs = [*(curve.best[curve.episodes <= count].min() for count in early), run["test"]]
        rows.append([f"`{method}`", *(f"{cost:.3f}" for cost in costs), f"{curve.dead_ends.sum():.0f}"])
    records.show("The best proxy cost on ariane133 within so many episodes, with no polish", rows)
    curves = {method: run["curve"] for method, run in runs.items()}
    draw_curves(
        given.output / "figure_5_1.png", "The thesis's policy, from ariane (rebuilt) to ariane133", curves
    )


if __name__ == "__main__":
    main()
