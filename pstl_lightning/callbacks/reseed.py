"""Random numbers that are the same after a resume."""

from pytorch_lightning import LightningModule, Trainer

from pstl_lightning.loop import start_next_epoch_afresh
from pstl_lightning.packages import EitherCallback
from pstl_lightning.search.randomness import reseed


class ReseedEpochs(EitherCallback):
    """Seed each epoch from its number and rank, so that shuffling and dropout need no saved state."""

    def __init__(self, *purpose: int | str) -> None:
        self.purpose = purpose

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start_next_epoch_afresh(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reseed(*self.purpose, trainer.current_epoch, trainer.global_rank)
