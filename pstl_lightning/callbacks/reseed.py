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
    torch.manual_seed(seed)


class ReseedEpochs(Callback):
    """Seed each epoch from its number and rank, so that shuffling and dropout need no saved state."""

    def __init__(self, *purpose: int | str) -> None:
        self.purpose = purpose

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A resumed fit would keep the iterator that it made before the epoch was seeded and given to the
        # sampler. Our checkpoints lie between epochs, so the next epoch can start like any other.
        trainer.fit_loop.on_iteration_done()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reseed(*self.purpose, trainer.current_epoch, trainer.global_rank)
