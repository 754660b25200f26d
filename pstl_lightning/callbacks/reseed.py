"""Random numbers that are the same after a resume."""

import random

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from pstl_lightning.seeding import derive_seed


def reseed(*purpose: int | str) -> None:
    """Seed the global generators for ``purpose``. Unlike ``seed_everything``, it keeps the run's seed."""
    seed = derive_seed(*purpose)
    random.seed(seed)
    np.random.seed(seed)
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:
        # That would queue a call and its traceback for each absent device: milliseconds in every epoch.
        torch.default_generator.manual_seed(seed)


def start_next_epoch_afresh(trainer: Trainer) -> None:
    """Make a fit that was resumed between two epochs begin the next one like any other.

    Lightning would keep the iterator that it made before that epoch was seeded and given to the sampler.
    """
    loop = trainer.fit_loop
    if loop.restarted_on_epoch_end:  # Only with max_steps.
        loop.epoch_progress.increment_completed()
        loop.epoch_loop.restarting = False
        loop.epoch_loop.on_iteration_done()
    loop.on_iteration_done()


class ReseedEpochs(Callback):
    """Seed each epoch from its number and rank, so that shuffling and dropout need no saved state."""

    def __init__(self, *purpose: int | str) -> None:
        self.purpose = purpose

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start_next_epoch_afresh(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reseed(*self.purpose, trainer.current_epoch, trainer.global_rank)
