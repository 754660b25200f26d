"""Each method's MAE on a health config, paired by seed against ridge and scratch.

    python benchmarks/health.py [tcga_brca|gse74193_brain|thesis] [--seeds 5] [compare options]

It is one `compare`, which a second call with the same code and options resumes.
`thesis` gives the thesis's Tables 5.3 and 5.4.
"""

import argparse
import json
from pathlib import Path

from records import run_folder

from pstl_lightning import cli
from pstl_lightning.transfer.comparison import Comparison, Estimate

CONFIGS = Path(__file__).parents[1] / "configs" / "health"


def percent(line, other):
    """Return by how much `line` is above `other`, as a mean over seeds with its 95% interval."""
    if other is None or other is line:
        return ""
    ratios = [100 * (run["test_full"] / other.runs[seed]["test_full"] - 1) for seed, run in line.runs.items()]
    found = Estimate.of(ratios)
    return f"{found.mean:+.1f}" + ("" if found.margin is None else f" ± {found.margin:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = sorted(path.stem for path in CONFIGS.glob("*.yaml"))
    parser.add_argument("config", nargs="?", choices=names, default="tcga_brca")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/health"))
    arguments, options = parser.parse_known_args()
    folder = run_folder(arguments.output, options) / arguments.config
    given = [
        f"--config={CONFIGS / arguments.config}.yaml",
        f"--seeds={arguments.seeds}",
        f"--output={folder}",
    ]
    cli.main(["compare", *given, "--resume=true", *options])

    results = json.loads((folder / "results.json").read_text())
    lines = Comparison(results["metric"], results["mode"], results["runs"]).lines
    others = [
        next((line for line in lines if line.row.method == name), None) for name in ("ridge", "scratch")
    ]
    print("\n| Method | MAE, all held out | MAE, 40 subjects | % above `ridge` | % above `scratch` |")
    print("| --- | --- | --- | --- | --- |")
    for line in lines:
        name = f"`{line.row.method}`" + (f" ({line.row.strategy})" if line.row.strategy else "")
        scores = [line.estimate(key).text() for key in ("test_full", "test")]
        print("|", " | ".join([name, *scores, *(percent(line, other) for other in others)]), "|")


if __name__ == "__main__":
    main()
