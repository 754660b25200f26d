"""Run StochasticNet's transfer experiment, check its two targets and draw the paper's Figure 1.

python benchmarks/stochasticnet.py [--output DIR] [--figure PNG] [OPTIONS OF compare]

Running it again with the same code and options resumes it, or only redraws the figure.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from pytorch_lightning import Callback, LightningModule, Trainer
from records import run_folder
from torch.utils.data import DataLoader, Subset

from pstl_lightning import cli
from pstl_lightning.files import atomic_write
from pstl_lightning.modules import ImageClassifier
from pstl_lightning.transfer.comparison import Estimate

CONFIG = Path(__file__).parents[1] / "configs" / "stochasticnet.yaml"
CURVES, CURVE_IMAGES = "errors.json", 500
LINES = {"finetune": ("with transfer", "tab:blue"), "scratch": ("baseline", "tab:purple")}
TARGET_GAIN, TARGET_CONNECTIVITY, TOLERANCE = 0.07, 0.75, 0.01

Run = dict[str, Any]


class ErrorCurves(Callback):
    """Record the error on a sample of the unaugmented training and test images. Training never sees it."""

    def __init__(self) -> None:
        self.errors: dict[str, list[float]] = {"training": [], "test": []}
        self._batches: dict[str, list[Any]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        training = data.train_dataloader().dataset
        training.set_epoch(0)
        for name, images in (("training", training), ("test", data.test_dataloader().dataset)):
            sample = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:CURVE_IMAGES]
            batches = DataLoader(Subset(images, sample.tolist()), batch_size=50)
            self._batches[name] = [[part.to(pl_module.device) for part in batch] for batch in batches]

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, batches in self._batches.items():
            wrong = torch.cat([pl_module(images).argmax(1) != labels for images, labels in batches])
            self.errors[name].append(float(wrong.float().mean()))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            with atomic_write(Path(trainer.default_root_dir, CURVES)) as partial:
                partial.write_text(json.dumps(self.errors))

    def state_dict(self) -> dict[str, Any]:
        return self.errors

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.errors = state_dict


def draw(folder: Path, runs: list[Run], path: Path) -> None:
    """Draw each seed's curves at the learning rate that it chose. They end where training stopped."""
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    labelled = set()
    for run in sorted(runs, key=lambda run: run["method"]):
        name, colour = LINES[run["method"]]
        trial = folder / run["stages"]["target"] / f"lr{run['learning_rate']}"
        for part, errors in json.loads((trial / CURVES).read_text()).items():
            label = None if (name, part) in labelled else f"{name}: {part} error"
            labelled.add((name, part))
            style = "-" if part == "test" else "--"
            axes.plot(range(1, len(errors) + 1), errors, style, color=colour, lw=1.2, alpha=0.8, label=label)
    axes.set(xlabel="epoch", ylabel="error", ylim=(0, None), title="StochasticNet on STL-10, a line per seed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=120)


def connectivity(checkpoint: Path) -> float:
    module = ImageClassifier.load_from_checkpoint(checkpoint, "cpu", weights_only=True)
    return float(module.network.connectivity())  # type: ignore[operator]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("runs/stochasticnet"))
    parser.add_argument("--figure", type=Path, help="default: figure1.png in the output folder")
    options, others = parser.parse_known_args()
    folder = run_folder(options.output, others)
    cli.main(
        [
            "compare",
            f"--config={CONFIG}",
            "--methods=[scratch,finetune]",
            "--seeds=3",
            f"--stages.target.callbacks={json.dumps([{'class_path': f'{__name__}.ErrorCurves'}])}",
            f"--output={folder}",
            f"--resume={str(folder.exists()).lower()}",
            *others,
        ]
    )
    runs = [
        run for run in json.loads((folder / "results.json").read_text())["runs"] if run["method"] in LINES
    ]
    figure = options.figure or folder / "figure1.png"
    draw(folder, runs, figure)

    errors = {method: [1 - run["test_full"] for run in runs if run["method"] == method] for method in LINES}
    gain = Estimate.of(
        [base - ours for base, ours in zip(errors["scratch"], errors["finetune"], strict=True)]
    )
    shares = [connectivity(folder / run["checkpoint"]) for run in runs]
    gained = gain.mean is not None and gain.mean >= TARGET_GAIN
    sparse = all(abs(share - TARGET_CONNECTIVITY) <= TOLERANCE for share in shares)
    for method, (name, _) in LINES.items():
        print(f"test error, {name}: {Estimate.of(errors[method]).text()}")
    print(f"lower with transfer by {gain.text()}; target {TARGET_GAIN}: {'met' if gained else 'MISSED'}")
    print(
        f"connectivity {min(shares):.4f} to {max(shares):.4f}; "
        f"target {TARGET_CONNECTIVITY} within {TOLERANCE}: {'met' if sparse else 'MISSED'}"
    )
    print(f"Figure: {figure}")


if __name__ == "__main__":
    main()
