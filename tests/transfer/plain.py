"""A user's own classes, written with no thought of this package, and a variant with its hooks."""

import os
import signal
from pathlib import Path

import torch
from PIL import Image
from pytorch_lightning import Callback, LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

NASTY = '<script>alert("x")</script>'


class Blobs(LightningDataModule):
    """Three classes of points. It splits anew, from the global generator, in every ``setup``."""

    def __init__(self, shift: float = 0.0, num_workers: int = 0):
        super().__init__()
        self.shift, self.num_workers = shift, num_workers

    def setup(self, stage):
        generator = torch.Generator().manual_seed(1)
        labels = torch.arange(111) % 3
        points = 2 * torch.eye(3, 6)[labels] + torch.randn(111, 6, generator=generator) + self.shift
        self.train, self.val, self.test = random_split(TensorDataset(points, labels), [48, 23, 40])

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=16, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=16)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=16)

    def predict_dataloader(self):
        return DataLoader(self.test, 16)


class Net(LightningModule):
    def __init__(self, width: int = 8, learning_rate: float = 0.02, notes: Path = Path("notes.txt")):
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = learning_rate
        self.layers = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 3))

    def forward(self, points):
        return self.layers(points)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)
        self.log("test_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Hooked(Net):
    metric, mode = "acc", "max"
    baselines = ("guess",)

    def __init__(self, learning_rates: tuple[float, ...] = (1e-6, 0.02), picture: bool = False):
        super().__init__()
        self.learning_rates, self.picture = learning_rates, picture

    def fit_probe(self, datamodule):
        points, labels = datamodule.train[:]
        with torch.no_grad():
            features = self.layers[:2](points.to(self.device)).double().cpu()
            ridge = features.T @ features + torch.eye(features.shape[1])
            self.layers[3].weight.copy_(torch.linalg.solve(ridge, features.T @ F.one_hot(labels).double()).T)
            self.layers[3].bias.zero_()

    def run_baseline(self, name, datamodule, folder):
        share = (datamodule.test[:][1] == 0).float().mean()
        return {"test": share, "test_full": share}

    def conclude(self, datamodule, folder):
        if self.picture:
            Image.new("RGB", (8, 8), "red").save(folder / "canvas.png")
        return {"episodes": 12, "notes": [NASTY]}

    def predict_step(self, batch, batch_idx):
        return {"file": ["=1+1"] * len(batch[0]), "class": self(batch[0]).argmax(1)}


class Plateau(Net):
    """Its rate halves after every epoch but the first."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.99
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


class Illustrated(Net):
    """It uses its logger as in any Lightning project."""

    def on_fit_start(self):
        self.logger.watch(self, log_freq=1, log_graph=False)

    def training_step(self, batch, batch_idx):
        self.log("batch", float(batch_idx))
        return super().training_step(batch, batch_idx)

    def on_validation_end(self):
        self.logger.log_image("samples", [Image.new("RGB", (8, 8), "red")])

    on_test_end = on_validation_end


class Interrupt(Callback):
    """Send this process the signal in ``STOP`` ("SIGTERM folder epoch") in the middle of that epoch."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        name, folder, epoch = os.environ.get("STOP", "none none -1").split()
        if Path(trainer.default_root_dir).name == folder and trainer.current_epoch == int(epoch):
            signal.raise_signal(getattr(signal, name))


class Fits(Callback):
    """Note the folder and first epoch of each fit."""

    seen: list[tuple[str, int]] = []  # noqa: RUF012
    started = False

    def on_train_epoch_start(self, trainer, pl_module):
        if not self.started:
            self.seen.append((Path(trainer.default_root_dir).name, trainer.current_epoch))
        self.started = True
