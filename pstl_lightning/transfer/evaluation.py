"""Score a module on held-out data, and find which of its logged values is the headline."""

import re
from dataclasses import dataclass

from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from pstl_lightning.contracts import data_hooks, module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.search.randomness import reseed
from pstl_lightning.seeding import run_seed
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.trainers import lone_trainer

_DIRECTIONS = {"max": r"acc|f1|auc|auroc|r2|iou|precision|recall|reward", "min": r"err|mae|mse|cost|loss"}


@dataclass(frozen=True)
class Headline:
    """The metric that methods are compared by, whether it should be high or low, and its logged name."""

    metric: str
    mode: str
    logged: str

    @classmethod
    def of(cls, config: Config, module: LightningModule, data: LightningDataModule) -> "Headline":
        """Take the config's choice or the module's. For a plain module, see what one test batch logs."""
        if not is_overridden("test_step", module) or not is_overridden("test_dataloader", data):
            raise InputError("Methods are scored on test data. Define test_step and test_dataloader.")
        hooks, mode = module_hooks(module), config.options.mode
        asked = config.options.metric or hooks.metric
        if hooks.mode and asked and asked == hooks.metric:
            return cls(asked, mode or hooks.mode, f"test_{asked}")

        trainer = lone_trainer(config, limit_test_batches=1)
        names = {re.sub(r"^test[_/]", "", name): name for name in _score("test", trainer, module, data)}
        candidates = [name for name in names if asked in (None, name, names[name])]
        for direction, pattern in _DIRECTIONS.items():
            for name in sorted(candidates, key=lambda name: "loss" in name):
                if re.search(pattern, name, re.IGNORECASE) and not (direction == "max" and "loss" in name):
                    return cls(name, mode or direction, names[name])
        if len(candidates) == 1 and mode:
            return cls(candidates[0], mode, names[candidates[0]])
        raise InputError(
            f"{type(module).__name__}.test_step logs {', '.join(names.values()) or 'nothing'}. "
            "Name a value that it logs with --metric, and give --mode max or min."
        )


def can_validate(module: LightningModule, data: LightningDataModule) -> bool:
    return is_overridden("validation_step", module) and is_overridden("val_dataloader", data)


def validate(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> dict[str, float]:
    """Return what the module logs on the validation data, if it has any."""
    return _score("validate", trainer, module, data) if can_validate(module, data) else {}


def test(
    trainer: Trainer, module: LightningModule, data: LightningDataModule, headline: Headline
) -> dict[str, float]:
    """Return ``test`` and ``test_full``. The module's state is then that of the full test set."""
    for metric in module.modules():
        if isinstance(metric, Metric):
            # Every rank has seen every sample, so there is nothing to gather: bool() is False.
            metric.distributed_available_fn = bool
    sets = (False, True) if overridden(data_hooks(data).full_test_dataloader) else (False,)
    scores = [_score("test", trainer, module, data, full).get(headline.logged) for full in sets]
    if scores[0] is None or scores[-1] is None:
        raise InputError(f"Testing logged no {headline.logged}. Check test_step and limit_test_batches.")
    return {"test": scores[0], "test_full": scores[-1]}


def _score(
    loop: str, trainer: Trainer, module: LightningModule, data: LightningDataModule, full: bool = False
) -> dict[str, float]:
    reseed(run_seed(), loop)
    run = trainer.test if loop == "test" else trainer.validate
    results = run(module, datamodule=for_trainer(data, trainer, full_test=full), verbose=False)
    return {name: value for result in results for name, value in result.items()}
