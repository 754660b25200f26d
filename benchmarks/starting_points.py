"""The networks and data that the speed and memory benchmarks share."""

import logging
import time
import warnings

import pytorch_lightning as pl
import torch
from images import place_of, run
from torch import nn
from torch.nn import functional as F

from pstl_lightning import ImageClassifier, STL10DataModule, USPSDataModule

QUIET = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="pytorch_lightning")


def ready(data, seed=0):
    data.seed = seed
    data.prepare_data()
    data.setup("fit")
    return data


def cifarnet(data=None, seed=0):
    """Return CifarNet trained on 400 MNIST images, and the target: USPS unless another is given."""
    folder = place_of("mnist_usps") / str(seed) / "zero_shot"
    run("mnist_usps", "zero_shot", seed)
    module = ImageClassifier.load_from_checkpoint(
        folder / f"seed{seed}/source/model.ckpt", "cpu", weights_only=True
    )
    data = ready(data or USPSDataModule(), seed)
    module.adapt_to(data)
    return module, data


def resnet18(image_size):
    """Return ImageNet's ResNet-18 with a new head, and STL-10."""
    module, data = ImageClassifier("timm/resnet18.a1_in1k", image_size=image_size), ready(STL10DataModule())
    module.adapt_to(data)
    return module, data


class Foreign(pl.LightningModule):
    """A module as anyone might write it, which knows nothing of the search."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        )
        self.classifier = nn.Sequential(nn.Linear(2048, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.classifier(self.features(images).view(len(images), -1)), labels)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def timed(work):
    """Return the seconds that ``work`` takes, once a GPU has finished too."""
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started
