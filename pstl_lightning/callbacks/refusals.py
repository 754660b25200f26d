"""What a search cannot live with, refused by name before it can spoil a result."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import distributed

from pstl_lightning.errors import InputError

# By name, since the two Lightning packages' classes are unrelated.
_CALLBACKS = {
    "StochasticWeightAveraging": "it would replace the result and reset BatchNorm's statistics",
    "WeightAveraging": "its average would replace the result",
    "ModelPruning": "it changes the weights between generations. Prune before the search",
    "BaseFinetuning": "the search decides once what moves. Freeze layers yourself, or give parameters=",
    "LearningRateFinder": "the search has no learning rate",
    "BatchSizeFinder": "the search takes no gradient steps to try a batch size on",
}
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"}
_OWN_FITNESS = "give ParameterSearch a fitness=(module, batch) -> Tensor"


def check_trainer(trainer: Trainer) -> None:
    """Refuse the callbacks and flags that only make sense for gradient steps."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind in _kinds(callback) & _CALLBACKS.keys():
            name = type(callback).__name__
            raise InputError(f"ParameterSearch cannot run with {name}: {_CALLBACKS[kind]}. Leave {name} out.")
    if sum("ParameterSearch" in _kinds(callback) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
        raise InputError("A Trainer runs one ParameterSearch. Give each search a Trainer of its own.")
    if _kinds(trainer.strategy) & _SHARDING:
        name = type(trainer.strategy).__name__
        raise InputError(f"ParameterSearch needs whole weights, which {name} shards. Use strategy='ddp'.")
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        raise InputError("ParameterSearch reads its data once. Leave reload_dataloaders_every_n_epochs out.")


def check_step(module: LightningModule) -> None:
    """Refuse a ``training_step`` that cannot be given a batch."""
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise InputError(f"training_step takes dataloader_iter, not a batch. Change that, or {_OWN_FITNESS}.")


@contextmanager
def explaining(module: LightningModule, trial: Callable[[], Any]) -> Iterator[None]:
    """If the block fails, find out with ``trial`` whether the fitness needs what a search turns off."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if _works(module, trial, training=False, gradients=False):
            raise
        if _works(module, trial, training=False, gradients=True):
            raise InputError(
                "The fitness takes gradients, which a search turns off. Put that part under "
                f"torch.enable_grad(), or {_OWN_FITNESS} without it."
            ) from error
        if _works(module, trial, training=True, gradients=True):
            raise InputError(
                f"The fitness works only in training mode, and a search scores in eval mode. To go on, "
                f"{_OWN_FITNESS} that works there."
            ) from error
        raise


@contextmanager
def without_collectives() -> Iterator[None]:
    """Refuse a fitness that talks to other ranks, on its first call, which all of them make."""
    before = _collectives()
    yield
    if _collectives() != before:
        raise InputError(
            "The fitness uses all_gather, a metric's compute() or another collective, which would hang since "
            f"ranks do different work. Move it out of training_step, or {_OWN_FITNESS} without it."
        )


def _collectives() -> int:
    world: Any = distributed.group.WORLD if distributed.is_available() else None
    return int(world._get_sequence_number_for_group()) if world and world.size() > 1 else 0


def _kinds(thing: object) -> set[str]:
    return {kind.__name__ for kind in type(thing).__mro__}


def _works(module: LightningModule, trial: Callable[[], Any], training: bool, gradients: bool) -> bool:
    module.train(training)
    try:
        with torch.set_grad_enabled(gradients):
            trial()
    except Exception:
        return False
    return True
