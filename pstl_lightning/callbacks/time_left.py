"""The time left in a Trainer's long loops."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.messages import tracked
from pstl_lightning.packages import EitherCallback


class TimeLeft(EitherCallback):
    """Count the batches of training, scoring and predicting. ``name`` says which stage is training."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._loops: dict[str, Iterator[int]] = {}

    def _begin(self, trainer: Trainer, loop: str, what: str, batches: Any) -> None:
        total = sum(batches) if isinstance(batches, list) else batches
        steps = range(int(total)) if 0 < total < math.inf else count()
        shown = trainer.is_global_zero and trainer.progress_bar_callback is None
        self._loops[loop] = tracked(steps, what, shown=shown)
        self._advance(loop)

    def _advance(self, loop: str) -> None:
        next(self._loops[loop], None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epochs = math.inf if (trainer.max_epochs or -1) < 0 else trainer.max_epochs or 0
        searches = any(isinstance(own, ParameterSearch) for own in trainer.callbacks)  # type: ignore[attr-defined]
        batches = (epochs - trainer.current_epoch) * (1 if searches else trainer.num_training_batches)
        if trainer.max_steps > 0:
            batches = min(
                batches, (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
            )
        self._begin(trainer, "train", f"{self.name}, unless it stops early", batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "score", "Validating", trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "score", "Testing", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, "score", "Predicting", trainer.num_predict_batches)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._advance("train")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._advance("score")

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Dropping the counters clears their bars."""
        self._loops.clear()

    on_exception = on_train_end
