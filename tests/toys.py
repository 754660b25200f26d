"""Small networks, modules and data for the tests of the search."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning.search import Problem

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def blobs(size=60, seed=0, shape=(1, 8, 8), classes=3, noise=1.0):
    """Samples around one centre per class. The centres are the same for every seed."""
    centres = torch.randn(classes, *shape, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(size) % classes
    spread = torch.randn(size, *shape, generator=torch.Generator().manual_seed(seed))
    return centres[labels] + noise * spread, labels


def loader(size=60, seed=0, batch_size=16, shuffle=False, **options):
    return DataLoader(TensorDataset(*blobs(size, seed, **options)), batch_size, shuffle=shuffle)


def cnn(seed=0, norm=False):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4) if norm else nn.Identity(),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(96, 16),
        nn.ReLU(),
        nn.Linear(16, 3),
    )


def classifier(base=pl.LightningModule):
    class Classifier(base):
        def __init__(self, network=None):
            super().__init__()
            self.network = cnn(norm=True) if network is None else network

        def forward(self, images):
            return self.network(images)

        def loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Classifier


Classifier = classifier()


def problem_for(network, data=None, validation=None, loss=F.cross_entropy, device="cpu", **options):
    def on_device(batches):
        return lambda copy: ([tensor.to(device) for tensor in batch] for batch in batches)

    network.to(device)
    return Problem(
        network,
        lambda batch, index: loss(network(batch[0]), batch[1]),
        on_device(loader() if data is None else data),
        None if validation is None else on_device(validation),
        **options,
    )


def run(strategy, problem, generations):
    """Return the search and each generation's outcome."""
    with problem.scoring():
        search = strategy.start(problem)
        return search, [search.advance(generation) for generation in range(generations)]


def mean_loss(network, data, loss=F.cross_entropy):
    inputs, targets = (tensor.to(next(network.parameters()).device) for tensor in data.dataset.tensors)
    with torch.no_grad():
        return float(loss(network.eval()(inputs), targets).float().mean())


def weights_of(network):
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def differing(first, second):
    return {name for name in first if not torch.equal(first[name], second[name])}
