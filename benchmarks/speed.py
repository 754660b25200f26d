"""Greedy's time with and without incremental scoring, against EvoTorch, and at ten times the samples.

    python benchmarks/speed.py [cifarnet evotorch foreign resnet18 samples] [--accelerator cuda]

Times are of a whole `Trainer.fit` of 50 generations of 10, on 360 images in batches of 32, with no
validation. Run it on an idle machine.
"""

import argparse
import copy

import pytorch_lightning as pl
import torch
from starting_points import QUIET, Foreign, cifarnet, ready, resnet18, timed
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import Greedy, MNISTDataModule, ParameterSearch, Subspace, USPSDataModule


def tensors(data):
    return TensorDataset(*(torch.cat(column) for column in zip(*data.train_dataloader(), strict=True)))


def search(module, images, strategy=None, **options):
    callback = ParameterSearch(strategy or Greedy(), **options)
    epochs = min(ARGUMENTS.generations, callback.strategy.generations)
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[callback], accelerator=ARGUMENTS.accelerator, **QUIET)
    module = copy.deepcopy(module)
    return timed(lambda: trainer.fit(module, DataLoader(images, 32))), callback


def against_whole_passes(name, module, images):
    search(module, TensorDataset(*images[:32]), Greedy(1, 2))  # loads kernels, for both alike
    (fast, ours), (slow, reference) = (search(module, images, incremental=choice) for choice in (True, False))
    winners = [[entry["mutation"] for entry in callback.history] for callback in (ours, reference)]
    same = "the same" if winners[0] == winners[1] else "DIFFERENT"
    wins = sum(map(bool, winners[0]))
    print(f"{name}: {fast:.2f} s against {slow:.2f} s, {slow / fast:.1f}x; {same} {wins} winners", flush=True)


def on_cifarnet():
    module, data = cifarnet()
    against_whole_passes("CifarNet", module, tensors(data))


def on_foreign():
    torch.manual_seed(0)
    module, source = Foreign(), DataLoader(tensors(ready(MNISTDataModule())), 32)
    pl.Trainer(max_epochs=10, accelerator="cpu", **QUIET).fit(module, source)
    images, labels = tensors(ready(USPSDataModule())).tensors
    against_whole_passes("Someone else's CNN", module, TensorDataset(images.contiguous(), labels))


def on_resnet18():
    module, data = resnet18(32)
    module.fit_probe(data)
    against_whole_passes("ResNet-18 at 32 x 32, with a fitted head", module, tensors(data))


def on_evotorch():
    from evotorch.neuroevolution import SupervisedNE

    module, data = cifarnet()
    images = tensors(data)
    seconds, callback = search(module, images)
    count = callback.summary()["candidates"]
    device = ARGUMENTS.accelerator
    problem = SupervisedNE(
        images, module.network, torch.nn.CrossEntropyLoss(), minibatch_size=len(images), device=device
    )
    parent = torch.nn.utils.parameters_to_vector(module.network.parameters()).detach().to(device)
    population = problem.generate_batch(10)

    def score():
        for _ in range(count // 10):
            population.set_values(parent.expand(10, -1))
            problem.evaluate(population)

    with torch.no_grad():
        theirs = timed(score)
    print(
        f"EvoTorch, {count} candidates: {seconds:.2f} s against {theirs:.2f} s, {theirs / seconds:.1f}x",
        flush=True,
    )


def on_samples():
    for strategy in (Greedy(), Subspace()):
        seconds = []
        for size in (400, 4000):
            module, data = cifarnet(USPSDataModule(train_size=size))
            seconds.append(search(module, tensors(data), strategy)[0])
        name = type(strategy).__name__
        print(
            f"{name}, 3,600 against 360 images: {seconds[1]:.2f} s, {seconds[1] / seconds[0]:.1f}x",
            flush=True,
        )


CASES = {
    "cifarnet": on_cifarnet,
    "evotorch": on_evotorch,
    "foreign": on_foreign,
    "resnet18": on_resnet18,
    "samples": on_samples,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="case")
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--generations", type=int, default=50)
    ARGUMENTS = parser.parse_args()
    for case in ARGUMENTS.cases:
        CASES[case]()
