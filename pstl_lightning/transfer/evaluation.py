"""Score a module on held-out data, and find which of its logged values is the headline."""

import re
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics import Metric

from pstl_lightning.contracts import data_hooks, module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.packages import defines
from pstl_lightning.search.randomness import reseed
from pstl_lightning.seeding import run_seed
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.failures import first_meeting, lightning_refusals
from pstl_lightning.transfer.trainers import lone_trainer

_DIRECTIONS = {
    "max": r"acc|f1|auc|auroc|r2|iou|precision|recall|reward",
    "min": r"err|mae|mse|cost|loss|nll|perplexity",
}


@dataclass(frozen=True)
class Headline:
    """The metric that methods are compared by, whether it should be high or low, and its logged name."""

    metric: str
    mode: str
    logged: str

    @classmethod
    def of(cls, config: Config, module: LightningModule, data: LightningDataModule) -> "Headline":
        """Take the config's choice or the module's. For a plain module, see what one test batch logs."""
        if not defines(module, "test_step") or not defines(data, "test_dataloader"):
            raise InputError("Methods are scored on test data. Define test_step and test_dataloader.")
        hooks, mode = module_hooks(module), config.options.mode
        asked = config.options.metric or hooks.metric
        if hooks.mode and asked and asked == hooks.metric:
            return cls(asked, mode or hooks.mode, f"test_{asked}")

        names = {re.sub(r"^test[_/]", "", name): name for name in try_batch("test", config, module, data)}
        candidates = [name for name in names if asked in (None, name, names[name])]
        for direction in _DIRECTIONS:
            for name in sorted(candidates, key=lambda name: "loss" in name):
                if _direction(name) == direction:
                    return cls(name, mode or direction, names[name])
        if len(candidates) == 1 and mode:
            return cls(candidates[0], mode, names[candidates[0]])
        raise InputError(
            f"{type(module).__name__}.test_step logs {', '.join(names.values()) or 'nothing'}. "
            "Name a value that it logs with --metric, and give --mode max or min."
        )


@dataclass(frozen=True)
class Monitor:
    """The logged value that picks the epoch and the learning rate, and whether it should be high or low."""

    name: str = "val_loss"
    mode: str = "min"

    @classmethod
    def of(cls, config: Config, module: LightningModule, data: LightningDataModule) -> "Monitor":
        """Take the config's choice or the module's. Otherwise see what one validation batch logs."""
        hooks, asked, mode = module_hooks(module), config.options.monitor, config.options.monitor_mode
        if hooks.monitor and asked in (None, hooks.monitor):
            return cls(hooks.monitor, mode or hooks.monitor_mode or _direction(hooks.monitor) or "min")
        logged = try_batch("validate", config, module, data) if can_validate(module, data) else []
        if asked and asked not in logged:
            raise InputError(
                f"monitor: {type(module).__name__} logs no {asked} in validation, but "
                f"{', '.join(logged) or 'nothing'}. Name a value that it logs."
            )
        # The plainest name is the total, as val/loss is beside val/loss_boxes.
        known = sorted(filter(_direction, logged), key=lambda n: (n != cls.name, "loss" not in n, len(n)))
        name = asked or next(iter(known), cls.name)
        mode = mode or _direction(name)
        if mode is None:
            raise InputError(f"monitor: should {name} be high or low? Give monitor_mode, as max or min.")
        return cls(name, mode)


def _direction(name: str) -> str | None:
    found = [mode for mode, pattern in _DIRECTIONS.items() if re.search(pattern, name, re.IGNORECASE)]
    # An f1_loss and an accuracy_error should be low.
    return found[-1] if found else None


def check_kinds(module: LightningModule, data: LightningDataModule) -> None:
    """Refuse a module and a DataModule that name different kinds of batch."""
    wanted, served = module_hooks(module).batch_kind, data_hooks(data).batch_kind
    if wanted and served and wanted != served:
        raise InputError(
            f"{type(module).__name__} takes {wanted}, and {type(data).__name__} serves {served}. "
            "Give a model and data of the same domain."
        )


def try_batch(loop: str, config: Config, module: LightningModule, data: LightningDataModule) -> list[str]:
    """Return the names that one batch logs in the ``loop``, which is ``test`` or ``validate``."""
    trainer = lone_trainer(config, limit_test_batches=1, limit_val_batches=1, inference_mode=False)
    with first_meeting(module, data):
        return list(_score(loop, trainer, module, data))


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
