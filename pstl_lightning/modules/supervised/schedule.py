"""How long a stage trains and at what rates: one cycle for pretrained weights, and else until it stalls."""

import math
from typing import Any

from pytorch_lightning import Trainer

LEARNING_RATES = (3e-4, 1e-3, 3e-3)
"""For random weights."""
BATCH_NORM_RATES = (7e-4, 2e-3)
"""For pretrained weights. BatchNorm undoes a filter's scale, so these networks want far larger steps."""
LAYER_NORM_RATES = (2e-5, 1e-4)
MIN_EPOCHS = 4
MAX_EPOCHS = 200


class OneCycle:
    """Warm up for a quarter of the steps, and cool to zero along a cosine. The last epoch is kept."""

    weight_decay = 0.01
    _EPOCHS = 30
    _SAMPLES = 360
    """So many samples get ``_EPOCHS``. Four times as many get half."""
    _WARM_UP = 0.25

    def trainer_defaults(self, samples: int) -> dict[str, Any]:
        epochs = round(self._EPOCHS * math.sqrt(self._SAMPLES / samples))
        return {"max_epochs": _within_bounds(epochs), "patience": None, "keep_last": True}

    def rate_factor(self, step: int, trainer: Trainer) -> float:
        """Return the share of the peak rate for this step, which is counted from 1."""
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return InverseSquareRoot().rate_factor(step, trainer)
        done = min(step / (steps + 1), 1.0)
        if done < self._WARM_UP:
            return done / self._WARM_UP
        cooled = (done - self._WARM_UP) / (1 - self._WARM_UP)
        return (1 + math.cos(math.pi * cooled)) / 2


class InverseSquareRoot:
    """Warm up briefly, and decay by the square root of time, which needs no known end."""

    weight_decay = 0.0
    _SAMPLES_PER_STAGE = 220_000
    _PATIENCE = 20
    _WARM_UP_STEPS = 36
    _DECAY_FROM_EPOCH = 3

    def trainer_defaults(self, samples: int) -> dict[str, Any]:
        return {"max_epochs": _within_bounds(self._SAMPLES_PER_STAGE // samples), "patience": self._PATIENCE}

    def rate_factor(self, step: int, trainer: Trainer) -> float:
        """Return the share of the peak rate for this step, which is counted from 1."""
        steps_per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        decay_from = self._DECAY_FROM_EPOCH * steps_per_epoch
        warm_up = min(self._WARM_UP_STEPS, max(decay_from, 1))
        return min(step / warm_up, 1.0, math.sqrt(decay_from / step))


def _within_bounds(epochs: int) -> int:
    return min(max(epochs, MIN_EPOCHS), MAX_EPOCHS)
