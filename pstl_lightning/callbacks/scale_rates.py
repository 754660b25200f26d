"""Other learning rates for a module that knows nothing of them."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch.optim import Optimizer

from pstl_lightning.packages import EitherCallback


class ScaleRates(EitherCallback):
    """Multiply every learning rate by ``factor``, for the length of each step, so schedulers never see it."""

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self.scaled = False
        """Whether any step had a rate to scale."""
        self._rates: dict[Optimizer, list[Any]] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_pre_hook(self._scale)
            optimizer.register_step_post_hook(self._restore)

    def _scale(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._rates:  # A step that calls its base class's runs the hooks again.
            return
        self._rates[optimizer] = [group.get("lr") for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            if group.get("lr"):
                group["lr"], self.scaled = group["lr"] * self.factor, True

    def _restore(self, optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates.pop(optimizer, ()), strict=False):
            if rate:
                group["lr"] = rate
