"""Score a module on held-out data, and find which of its logged values is the headline."""

import re
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics import Metric

from pstl_lightning.contracts import data_hooks, module_hooks, overridden
from pstl_lightning.errors import InputError, listed
from pstl_lightning.packages import defines
from pstl_lightning.search.randomness import reseed
from pstl_lightning.seeding import run_seed
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.directions import (
    MODES,
    direction_by_name,
    holds_metrics,
    stated_directions,
    words_of,
)
from pstl_lightning.transfer.failures import first_meeting, lightning_refusals
from pstl_lightning.transfer.trainers import lone_trainer

Logged = dict[str, str | None]
"""Each logged name, with ``max`` or ``min`` where its direction is known."""


@dataclass(frozen=True)
class Headline:
    """The metric that methods are compared by, whether it should be high or low, and its logged name."""

    metric: str
    mode: str
    logged: str
    is_declared: bool = False
    """Whether the module names it, so that no batch had to be tried."""

    @classmethod
    def of(
        cls, config: Config, module: LightningModule, data: LightningDataModule, begun: str | None = None
    ) -> "Headline":
        """Take the config's choice, the metric that a resumed run has ``begun`` with, or the module's.

        For a plain module, see what one test batch logs.
        """
        if not defines(module, "test_step") or not defines(data, "test_dataloader"):
            raise InputError("Methods are scored on test data. Define test_step and test_dataloader.")
        hooks, mode = module_hooks(module), config.options.mode
        asked = config.options.metric or begun or hooks.metric
        if hooks.mode in MODES and asked == hooks.metric and asked:
            return cls(asked, mode or str(hooks.mode), f"test_{asked}", is_declared=True)
        if hooks.mode in MODES and _is_of(hooks.metric, config.options.metric):
            mode = mode or hooks.mode

        logged = try_batch("test", config, module, data)
        fitting = {name: logged[name] for name in logged if asked in (None, name, _metric_of(name))}
        name = _plainest_score(fitting, mode)
        if name is None:
            remedy = "Name one with --metric" + ("" if asked or mode else ", and give --mode max or min")
            raise InputError(f"{type(module).__name__}.test_step logs {listed(logged)}. {remedy}.")
        mode = mode or logged[name]
        if mode is None:
            raise InputError(f"Should {name} be high or low? Its name does not say. Give --mode max or min.")
        return cls(_metric_of(name), mode, name)


def _is_of(own: str | None, asked: str | None) -> bool:
    """Tell whether the module's mode speaks of the metric that is used."""
    return asked is None or (own is not None and _metric_of(asked) == _metric_of(own))


def _metric_of(logged: str) -> str:
    return re.sub(r"^test[_/]", "", logged)


def _plainest_score(logged: Logged, mode: str | None) -> str | None:
    """Prefer a score to an error, and an error to a loss. A given ``mode`` rules out what goes against it."""
    known = [name for name in logged if logged[name] and mode in (None, logged[name])]
    if known:
        return min(known, key=lambda name: (logged[name] != "max", "loss" in words_of(name)))
    unknown = [name for name in logged if not logged[name]] or list(logged)
    return unknown[0] if len(unknown) == 1 else None


@dataclass(frozen=True)
class Monitor:
    """The logged value that picks the epoch and the learning rate, and whether it should be high or low."""

    name: str = "val_loss"
    mode: str = "min"

    @classmethod
    def of(cls, config: Config, module: LightningModule, data: LightningDataModule) -> "Monitor":
        """Take the config's choice or the module's. Otherwise see what one validation batch logs."""
        hooks, name, mode = module_hooks(module), config.options.monitor, config.options.monitor_mode
        is_modules = hooks.monitor and name in (None, hooks.monitor)
        if hooks.monitor_mode in MODES and name in (None, hooks.monitor):
            mode = mode or hooks.monitor_mode
        name = name or hooks.monitor
        is_settled = is_modules and (mode or not holds_metrics(module))
        tries = can_validate(module, data) and not is_settled
        logged = try_batch("validate", config, module, data) if tries else {}
        if name and not is_modules and name not in logged:
            raise InputError(
                f"monitor: {type(module).__name__} logs no {name} in validation, but {listed(logged)}. "
                "Name a value that it logs."
            )
        name = name or cls._plainest_loss(logged, mode)
        mode = mode or logged.get(name) or direction_by_name(name)
        if mode is None:
            raise InputError(f"monitor: should {name} be high or low? Give monitor_mode, as max or min.")
        return cls(name, mode)

    @classmethod
    def _plainest_loss(cls, logged: Logged, mode: str | None) -> str:
        """The shortest name is the total, as val/loss is beside val/loss_boxes."""
        known = [name for name in logged if logged[name] and mode in (None, logged[name])]
        if known or not (mode and logged):
            return min(
                known, key=lambda n: (n != cls.name, "loss" not in words_of(n), len(n)), default=cls.name
            )
        if name := _plainest_score(logged, mode):
            return name
        raise InputError(f"monitor_mode is {mode}, but of which of {listed(logged)}? Name it with monitor.")


def check_kinds(module: LightningModule, data: LightningDataModule) -> None:
    """Refuse a module and a DataModule that name different kinds of batch."""
    wanted, served = module_hooks(module).batch_kind, data_hooks(data).batch_kind
    if wanted and served and wanted != served:
        raise InputError(
            f"{type(module).__name__} takes {wanted}, and {type(data).__name__} serves {served}. "
            "Give a model and data of the same domain."
        )


def try_batch(loop: str, config: Config, module: LightningModule, data: LightningDataModule) -> Logged:
    """Return what one batch logs in the ``loop``, which is ``test`` or ``validate``."""
    trainer = lone_trainer(config, limit_test_batches=1, limit_val_batches=1, inference_mode=False)
    with first_meeting(module, data), stated_directions(module) as stated:
        names = list(_score(loop, trainer, module, data))
    return {
        name: stated.get(name.partition("/dataloader_idx_")[0]) or direction_by_name(name) for name in names
    }


def can_validate(module: LightningModule, data: LightningDataModule) -> bool:
    return defines(module, "validation_step") and defines(data, "val_dataloader")


def validate(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> dict[str, float]:
    """Return what the module logs on the validation data, if it has any."""
    return _score("validate", trainer, module, data) if can_validate(module, data) else {}


def test(
    trainer: Trainer, module: LightningModule, data: LightningDataModule, headline: Headline
) -> dict[str, Any]:
    """Return ``test``, ``test_full`` and their ``samples``. The module's state is then the full set's."""
    for metric in module.modules():
        if isinstance(metric, Metric):
            # Every rank has seen every sample, so there is nothing to gather: bool() is False.
            metric.distributed_available_fn = bool
    sets = (False, True) if overridden(data_hooks(data).full_test_dataloader) else (False,)
    scores, counts = [], []
    for full in sets:
        scores.append(_score("test", trainer, module, data, full).get(headline.logged))
        counts.append(None if module_hooks(module).scores_in_conclude else _samples(trainer))
    if scores[0] is None or scores[-1] is None:
        raise InputError(f"Testing logged no {headline.logged}. Check test_step and limit_test_batches.")
    return {
        "test": scores[0],
        "test_full": scores[-1],
        "samples": {"test": counts[0], "test_full": counts[-1]},
    }


def _samples(trainer: Trainer) -> int | None:
    """Return how many were just tested, if the loader tells."""
    loader = trainer.test_dataloaders
    if not isinstance(loader, DataLoader) or not loader.batch_size or not isinstance(loader.sampler, Sized):
        return None
    return int(min(len(loader.sampler), trainer.num_test_batches[0] * loader.batch_size))


def _score(
    loop: str, trainer: Trainer, module: LightningModule, data: LightningDataModule, full: bool = False
) -> dict[str, float]:
    reseed(run_seed(), loop)
    run = trainer.test if loop == "test" else trainer.validate
    with lightning_refusals():
        results = run(module, datamodule=for_trainer(data, trainer, full_test=full), verbose=False)
    return {name: value for result in results for name, value in result.items()}
