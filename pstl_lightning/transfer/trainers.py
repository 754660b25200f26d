"""A fresh Trainer for each stage: our defaults, then the module's, then the config's, then the stage's."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from pstl_lightning.callbacks.time_left import TimeLeft
from pstl_lightning.contracts import module_hooks
from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.options import Config, blame
from pstl_lightning.transfer.launcher import StopOnSigterm
from pstl_lightning.transfer.storage.checkpoints import SafeCheckpointIO

_DEFAULTS = {
    "devices": 1,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
_GRADIENT_DEFAULTS = {"max_epochs": 100, "patience": 20}
_LENGTH = {"max_epochs", "min_epochs", "max_steps", "min_steps"}
_STEP = {"accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"}
_GRADIENT_ONLY = _LENGTH | _STEP | {"val_check_interval", "check_val_every_n_epoch"}
_HARDWARE = {"accelerator", "strategy", "devices", "num_nodes", "precision", "plugins"}
_LIMITS = {"fast_dev_run", "limit_val_batches", "limit_test_batches", "limit_predict_batches"}
_ABOVE_ZERO = (
    "limit_train_batches",
    "accumulate_grad_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "max_epochs",
    "max_steps",
)
_FOR_SCORING = _HARDWARE | _LIMITS | {"deterministic", "benchmark", "inference_mode"}


def stage_options(
    config: Config, module: LightningModule, stage: str, method: str, generations: int | None = None
) -> dict[str, Any]:
    """Return the Trainer's arguments and ``patience``. The search stage gives its ``generations``."""
    own = module_hooks(module).trainer_defaults(stage, method)
    given, for_stage = config.trainer_options(), config.trainer_options(stage)
    if generations is None:
        return _DEFAULTS | _GRADIENT_DEFAULTS | own | given | for_stage
    given = {key: value for key, value in given.items() if key not in _GRADIENT_ONLY}
    generations = for_stage.get("max_epochs", generations)
    # The strategy watches the validation data itself, and a validation loop can cost more than a generation.
    search = {"check_val_every_n_epoch": max(generations, 1), "log_every_n_steps": 1}
    return _DEFAULTS | search | own | {"max_epochs": generations} | given | for_stage


def as_list(given: Any) -> list[Any]:
    """Return a Trainer's ``callbacks`` or ``logger`` argument as a list."""
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def fitting_trainer(
    config: Config,
    options: dict[str, Any],
    extra: list[Callback],
    folder: Path,
    seed: int,
    stage: str,
    wandb: Any = None,
) -> Trainer:
    """Return a Trainer that writes its logs and checkpoints in ``folder``, and to any ``wandb`` logger."""
    for name in _ABOVE_ZERO:
        value, endless = options.get(name), name.startswith("max") and options.get(name) == -1
        if isinstance(value, int | float) and value <= 0 and not endless:
            raise InputError(f"trainer: {name} is {value} in the {stage} stage. Give a value above 0.")
    arguments = {"default_root_dir": folder, **options, "enable_checkpointing": True}
    arguments.pop("patience", None)
    arguments.pop("keep_last", None)
    if arguments.get("logger", True) is True:
        arguments["logger"] = config.package.loggers.CSVLogger(
            folder, name="metrics", flush_logs_every_n_steps=1000
        )
    # A module's self.logger is the first one.
    arguments["logger"] = [*as_list(wandb), *as_list(arguments["logger"])]
    return _trainer(config, arguments, [*as_list(options.get("callbacks")), *extra], seed, stage)


def scoring_trainer(
    config: Config, seed: int = 0, stage: str = "", wandb: Any = None, **changes: Any
) -> Trainer:
    """Return a Trainer that logs to ``wandb`` alone, and in which every rank scores every sample once."""
    hardware = {key: value for key, value in config.trainer_options().items() if key in _FOR_SCORING}
    # A module that is configured for W&B may call its logger where no run is open.
    logger = wandb or (config.wandb is not None and [config.package.loggers.logger.DummyLogger()])
    silent = {"logger": logger, "enable_checkpointing": False, "use_distributed_sampler": False}
    return _trainer(
        config, _DEFAULTS | hardware | silent | changes, as_list(changes.get("callbacks")), seed, stage
    )


def lone_trainer(config: Config, **changes: Any) -> Trainer:
    """Return a scoring Trainer on the first of the configured devices."""
    devices = config.trainer_options().get("devices")
    first = devices[:1] if isinstance(devices, list) else 1
    return scoring_trainer(config, devices=first, num_nodes=1, strategy="auto", **changes)


def _trainer(
    config: Config, arguments: dict[str, Any], callbacks: list[Callback], seed: int, stage: str
) -> Trainer:
    with blame("trainer"):
        callbacks = [StopOnSigterm(), TimeLeft(f"The {stage} stage" if stage else "Measuring"), *callbacks]
        trainer: Trainer = config.package.Trainer(**{**arguments, "callbacks": callbacks})
    trainer.strategy.checkpoint_io = SafeCheckpointIO(seed, stage)
    return trainer
