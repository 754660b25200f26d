"""A fitness with no gradient: the cost of hard decisions, where some mistakes cost far more than others.

    python examples/decision_costs.py [SEEDS]

A small network reads scikit-learn's handwritten digits, reduced to 4 x 4 noisy pixels. Reading a digit too
low costs 10 and reading it too high costs 1. The source network has learnt from noisier images. Fine-tuning
can only follow the cross-entropy, while the search lowers the cost itself.
"""

import copy
import sys

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import ParameterSearch
from pstl_lightning.callbacks.best_weights import BestWeights
from pstl_lightning.transfer.comparison import Estimate

COSTS = 10 * torch.ones(10, 10).tril(-1) + torch.ones(10, 10).triu(1)  # [true digit, digit read]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def decision_cost(module, batch):
    images, digits = batch
    return COSTS[digits, module(images).argmax(1)]


class Reader(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 10))
        self.learning_rate = 0.01

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_cost", decision_cost(self, batch).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def fit(module, train, validation, epochs, callback):
    saving = isinstance(callback, BestWeights)  # it takes the place of ModelCheckpoint
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[callback], enable_checkpointing=saving, **QUIET)
    trainer.fit(
        module,
        DataLoader(TensorDataset(*train), 100, shuffle=True),
        DataLoader(TensorDataset(*validation), 100),
    )


def fine_tune(source, train, validation):
    """Keep the learning rate and the epoch with the lowest validation cost."""
    trials = []
    for rate in (3e-3, 1e-2, 3e-2):
        module, best = copy.deepcopy(source), BestWeights("val_cost", "min")
        module.learning_rate = rate
        fit(module, train, validation, 40, best)
        module.load_state_dict(best.weights)
        trials.append((best.score, module))
    return min(trials, key=lambda trial: trial[0])[1]


def compare(seed):
    """Return each method's mean cost on the test images."""
    pl.seed_everything(seed, verbose=False)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    images = F.avg_pool2d(pixels.float().view(-1, 1, 8, 8) / 16, 2).flatten(1)
    images = images + 0.15 * torch.randn_like(images)
    parts = torch.randperm(len(digits)).split([300, 400, 100, 997])
    noisier, train, validation, test = ((images[part], digits[part]) for part in parts)

    source = Reader()
    fit(source, (noisier[0] + 0.2 * torch.randn_like(noisier[0]), noisier[1]), validation, 20, pl.Callback())
    tuned, searched = fine_tune(source, train, validation), copy.deepcopy(source)
    fit(searched, train, validation, 25, ParameterSearch(fitness=decision_cost, seed=seed))

    with torch.no_grad():
        modules = {"source": source, "fine-tuned": tuned, "searched": searched}
        costs = {name: decision_cost(module, test) for name, module in modules.items()}
        cheapest = (tuned(test[0]).softmax(1) @ COSTS).argmin(1)
        costs["fine-tuned, then the least expected cost"] = COSTS[test[1], cheapest]
    return {name: float(cost.mean()) for name, cost in costs.items()}


if __name__ == "__main__":
    runs = [compare(seed) for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 5)]
    for name in runs[0]:
        print(f"{name}: {Estimate.of([run[name] for run in runs]).text()}")
