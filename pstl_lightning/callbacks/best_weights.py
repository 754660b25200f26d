"""The best epoch's weights, held in the checkpoint itself so that a resume needs one file."""

import math
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from pstl_lightning.networks.loading import non_finite
from pstl_lightning.packages import EitherCheckpoint


def is_better(score: float | None, other: float | None, mode: str) -> bool:
    """Whether ``score`` strictly beats ``other``. A missing or non-finite score beats nothing."""
    if score is None or not math.isfinite(score):
        return False
    if other is None or not math.isfinite(other):
        return True
    return score > other if mode == "max" else score < other


def copy_weights(module: nn.Module) -> dict[str, Any]:
    """Return a state dict that later training leaves unchanged."""
    return {
        name: value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
        for name, value in module.state_dict().items()
    }


class BestWeights(EitherCheckpoint):
    """Remember the weights with the best ``monitor``. Both stay None if it never has a finite value.

    With ``keep_last`` only the last score is noted, as suits a learning rate that falls to zero.
    ``ModelCheckpoint`` keeps the best weights in a second file, which a kill can leave ahead of the first.
    """

    def __init__(self, monitor: str, mode: str, keep_last: bool = False) -> None:
        self.monitor, self.mode, self.keep_last = monitor, mode, keep_last
        self.score: float | None = None
        self.weights: dict[str, Any] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        value = trainer.callback_metrics.get(self.monitor)
        if value is not None and self.keep_last:
            self.score = float(value) if math.isfinite(value) else None
        elif value is not None and is_better(float(value), self.score, self.mode):
            if non_finite(pl_module):  # Its accuracy is finite all the same.
                return
            self.score, self.weights = float(value), copy_weights(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.score, self.weights = state_dict["score"], state_dict["weights"]
