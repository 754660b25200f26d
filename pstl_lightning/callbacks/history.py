"""What a stage has done so far: its curves, its time and the checkpoint to resume it from."""

import time
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.networks.loading import non_finite
from pstl_lightning.packages import EitherCheckpoint

Point = dict[str, Any]
"""One epoch or generation: ``step`` and the values logged in it."""

SAVING_SHARE = 0.03
"""The share of a stage's time that may go into checkpoints to resume from."""
SHORTEST_GAP = 1.0
"""Seconds that pass before the first such checkpoint, and at least between two."""


class History(EitherCheckpoint):
    """Record a point per epoch, and now and then save a checkpoint between two epochs.

    It ends a fit whose weights are no longer finite, so that those are never saved.

    Args:
        path: The checkpoint to resume from, or None to save none.
        listener: Called on rank 0 with each new point.

    ``ModelCheckpoint`` would also save in a fit's last epoch, and a resume from there would train on.
    """

    state_key = "Journal"  # The key in stored checkpoints.

    def __init__(self, path: Path | None, listener: Callable[[Point], None]) -> None:
        self.path, self.listener = path, listener
        self.points: list[Point] = []
        self._started = time.perf_counter()
        self._next_save = self._started + SHORTEST_GAP
        self._validated = False

    @property
    def seconds(self) -> float:
        """The time since this history was made, plus that of the work which it resumed."""
        return time.perf_counter() - self._started

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning steps a plateau scheduler after the checkpoint is saved, so a resume makes up for it."""
        last = self.points[-1] if self.points else {}
        for config in trainer.lr_scheduler_configs:
            due = config.monitor in last and last["step"] % config.frequency == 0
            if due and config.reduce_on_plateau and config.interval == "epoch":
                pl_module.lr_scheduler_step(config.scheduler, last[str(config.monitor)])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.points.append(self._point(trainer))
        self._validated = False
        if trainer.is_global_zero:
            self.listener(self.points[-1])
        diverged = bool(non_finite(pl_module))
        trainer.should_stop |= trainer.strategy.reduce_boolean_decision(diverged, all=False)
        # A checkpoint forgets that the fit was about to stop, so resuming it would train on.
        ending = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if self.path and not ending and trainer.strategy.broadcast(time.perf_counter() >= self._next_save):
            before = time.perf_counter()
            trainer.save_checkpoint(self.path, weights_only=False)
            after = time.perf_counter()
            self._next_save = after + max(SHORTEST_GAP, (after - before) / SAVING_SHARE)

    def _point(self, trainer: Trainer) -> Point:
        values: Point = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value.numel() == 1 and (self._validated or not name.startswith("val"))
        }
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ParameterSearch) and callback.history:
                values |= callback.history[-1]
        values.pop("generation", None)
        known = {k: v for k, v in values.items() if v is not None and (isinstance(v, str) or isfinite(v))}
        return {**known, "step": trainer.current_epoch + 1}

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.points = state_dict["points"]
        self._started -= state_dict["seconds"]
