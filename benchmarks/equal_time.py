"""Accuracy for equal time on MNIST > USPS: Subspace against EvoTorch's gradient-free optimisers.

    python benchmarks/equal_time.py [--seeds 3]

Every EvoTorch run gets the seconds that Subspace took, the same source, augmented copies and output scaling,
and cached convolution features. Its optimiser, step size and layers are chosen on the first seed's
validation images, at no cost to its time. Run it on an idle machine.
"""

import argparse
import copy
import logging
import time

import pytorch_lightning as pl
import torch
from evotorch import Problem
from evotorch.algorithms import CEM, PGPE, SNES
from starting_points import QUIET, cifarnet, timed
from torch.nn import functional as F

from pstl_lightning import ParameterSearch, Subspace
from pstl_lightning.transfer.comparison import Estimate

OPTIMISERS = {
    "SNES": lambda problem, step: SNES(problem, popsize=50, stdev_init=step),
    "CEM": lambda problem, step: CEM(problem, popsize=100, parenthood_ratio=0.25, stdev_init=step),
    "PGPE": lambda problem, step: PGPE(
        problem,
        popsize=50,
        stdev_init=step,
        center_learning_rate=step / 4,
        stdev_learning_rate=0.1,
        optimizer="adam",
    ),
}
SETTINGS = [(name, step, "head") for name in OPTIMISERS for step in (0.003, 0.02, 0.1)]
SETTINGS += [("PGPE", step, "hidden") for step in (0.0005, 0.003)]


def inputs_of(module, layer, loaders):
    seen, labels = [], []
    with module.network.get_submodule(layer).register_forward_pre_hook(
        lambda _, given: seen.append(given[0])
    ):
        for loader in loaders:
            for images, classes in loader:
                module(images)
                labels.append(classes)
    return torch.cat(seen), torch.cat(labels)


def copies(data):
    loader = data.train_dataloader()
    for epoch in range(10):
        loader.sampler.set_epoch(epoch)
        yield loader


@torch.no_grad()
def evolve(module, data, seconds, optimiser, step, first_layer):
    """Return a copy of the module with the weights that validated best within ``seconds``."""
    started, module = time.perf_counter(), copy.deepcopy(module).eval()
    layers = [module.network.hidden, module.network.head][first_layer == "head" :]
    weights = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    features, labels = inputs_of(module, first_layer, copies(data))
    held = inputs_of(module, first_layer, [data.val_dataloader()])

    def losses(changes, inputs, classes):
        parts = iter(changes.split([tensor.numel() for tensor in weights], 1))
        for layer in layers:
            weight, bias = layer.weight + next(parts).view(-1, *layer.weight.shape), layer.bias + next(parts)
            inputs = (inputs if layer is layers[0] else inputs.relu()) @ weight.mT + bias[:, None]
        return F.cross_entropy(inputs.mT, classes.expand(len(changes), -1), reduction="none").mean(1)

    def fitness(changes):
        rows = torch.randint(len(labels), (256,))
        return losses(changes, features[rows], labels[rows])

    logits = layers[-1](features if len(layers) == 1 else layers[0](features).relu())
    factor = min(torch.logspace(-1.7, 0.3, 30), key=lambda factor: F.cross_entropy(logits * factor, labels))
    for tensor in weights[-2:]:
        tensor *= factor
    best = torch.zeros(sum(tensor.numel() for tensor in weights))
    problem = Problem(
        "min", fitness, solution_length=len(best), initial_bounds=(-1e-9, 1e-9), vectorized=True
    )
    searcher, lowest = OPTIMISERS[optimiser](problem, step), losses(best[None], *held)
    while time.perf_counter() - started < seconds:
        searcher.step()
        centre = searcher.status["center"].clone()
        if (loss := losses(centre[None], *held)) < lowest:
            best, lowest = centre, loss
    for tensor, change in zip(weights, best.split([tensor.numel() for tensor in weights]), strict=True):
        tensor += change.view(tensor.shape)
    return module, float(lowest)


@torch.no_grad()
def accuracy(module, data):
    right = [module.eval()(images).argmax(1) == labels for images, labels in data.full_test_dataloader()]
    return float(torch.cat(right).float().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    logging.getLogger("evotorch").setLevel(logging.ERROR)
    ours, theirs, chosen = [], [], None
    for seed in range(parser.parse_args().seeds):
        source, data = cifarnet(seed=seed)
        module, callback = copy.deepcopy(source), ParameterSearch(Subspace(), seed=seed)
        trainer = pl.Trainer(
            max_epochs=25, callbacks=[callback], accelerator="cpu", check_val_every_n_epoch=25, **QUIET
        )
        seconds = timed(lambda: trainer.fit(module, data))  # noqa: B023
        torch.manual_seed(seed)
        chosen = chosen or min(SETTINGS, key=lambda setting: evolve(source, data, seconds, *setting)[1])
        ours.append(accuracy(module, data))
        theirs.append(accuracy(evolve(source, data, seconds, *chosen)[0], data))
        print(
            f"seed {seed}, {seconds:.1f} s each: Subspace {ours[-1]:.4f}, {chosen} {theirs[-1]:.4f}",
            flush=True,
        )
    gap = Estimate.of([a - b for a, b in zip(ours, theirs, strict=True)])
    print(
        f"Subspace {Estimate.of(ours).text()}, EvoTorch {Estimate.of(theirs).text()}, difference {gap.text()}"
    )


if __name__ == "__main__":
    main()
