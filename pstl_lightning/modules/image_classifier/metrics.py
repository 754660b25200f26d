"""The scores of one pass over labelled images, and their picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

from pstl_lightning.datamodules.class_names import merge_classes
from pstl_lightning.figures import save_picture, shortened


class Scorecard:
    """Score a network's ``outputs`` against labels that index ``classes``, matching the two by name.

    An image of a class that the network lacks counts as wrong, and is left out of the cross-entropy.
    Nothing is synchronised between ranks: each of them sees every image.
    """

    def __init__(
        self, outputs: Sequence[str], classes: Sequence[str], device: torch.device, confusion: bool
    ) -> None:
        self.names, positions = merge_classes(outputs, classes)
        self._positions = torch.tensor(positions, device=device)
        options = {"validate_args": False, "sync_on_compute": False}
        count = max(2, len(self.names))
        self._accuracy = MulticlassAccuracy(count, average="micro", **options).to(device)  # type: ignore[arg-type]
        self._confusion = MulticlassConfusionMatrix(count, **options).to(device) if confusion else None  # type: ignore[arg-type]
        self._loss, self._brier = (MeanMetric(sync_on_compute=False).to(device) for _ in range(2))
        self.images = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        truth, guess = self._positions[labels], logits.argmax(1)
        known = truth < logits.shape[1]
        log_probabilities = F.log_softmax(logits.float(), 1)
        loss = F.nll_loss(log_probabilities, truth * known, reduction="none")
        brier = log_probabilities.exp().square().sum(1) - 2 * (-loss).exp() * known + 1
        # A diverged network is wrong on every image. torchmetrics would skip its NaN losses.
        self._loss.update(loss[known].nan_to_num(torch.inf, torch.inf))
        self._brier.update(brier.nan_to_num(2.0))
        self._accuracy.update(guess.where(logits.isfinite().all(1), (truth == 0).long()), truth)
        if self._confusion is not None:
            self._confusion.update(guess, truth)
        self.images += len(labels)

    def scores(self) -> dict[str, Tensor]:
        """Return the mean cross-entropy, the accuracy, and ``score``, by which models are selected.

        That is the accuracy with ties broken by the Brier score, which lies in 0..2 and so moves it by less
        than one image. Cross-entropy would stop too early: it rises while accuracy still does.
        """
        accuracy = self._accuracy.compute()
        score = accuracy - self._brier.compute() / (2 * self.images)
        return {"loss": self._loss.compute(), "accuracy": accuracy, "score": score}

    def confusion(self) -> Tensor:
        """Return the counts: a row for each true class, a column for each predicted one."""
        assert self._confusion is not None
        return self._confusion.compute().cpu()


MAX_NUMBERED, MAX_NAMED = 20, 60


def draw_confusion(counts: NDArray[np.int64], classes: Sequence[str], path: Path) -> None:
    """Write a PNG of ``counts`` (true class, predicted class), shaded by the share of each true class."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = min(10.0, 3.0 + 0.28 * len(classes))
    figure = Figure(figsize=(side + 0.8, side), layout="constrained")
    axes = figure.subplots()
    shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(shading, shrink=0.7, label="share of the true class", format=PercentFormatter(1))
    title = f"{counts.trace() / counts.sum():.1%} right of {counts.sum():,} held-out images"
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    if len(classes) <= MAX_NAMED:
        names = [shortened(name) for name in classes]
        axes.set_xticks(range(len(names)), names, parse_math=False, fontsize=9)
        if max(map(len, names)) > 3:
            for label in axes.get_xticklabels():
                label.set(rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=9)
    if len(classes) <= MAX_NUMBERED:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    save_picture(figure, path)
