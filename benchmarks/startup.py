"""The CPU time of commands that train nothing, against importing Lightning: python benchmarks/startup.py."""

import argparse
import resource
import subprocess
import sys

COMMANDS = {
    "import pytorch_lightning": ["-c", "import pytorch_lightning"],
    "fit --help": ["-m", "pstl_lightning", "fit", "--help"],
    "fit --epochs 3": ["-m", "pstl_lightning", "fit", "--epochs", "3"],
}


def cpu_seconds(args: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if "Traceback" in done.stderr:
        raise SystemExit(done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="The least time of this many runs counts.")
    rounds = [[cpu_seconds(args) for args in COMMANDS.values()] for _ in range(parser.parse_args().repeats)]
    least = [min(times) for times in zip(*rounds, strict=True)]
    for name, seconds in zip(COMMANDS, least, strict=True):
        print(f"{name:<26}{seconds:5.2f} s  {seconds / least[0]:.2f}x")


if __name__ == "__main__":
    main()
