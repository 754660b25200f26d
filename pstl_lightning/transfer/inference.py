"""``validate``, ``test``, ``predict`` and ``export``: use a checkpoint, in one process."""

import json
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from numpy import ndarray
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor

from pstl_lightning.contracts import module_hooks
from pstl_lightning.errors import InputError, listed
from pstl_lightning.files import write_csv
from pstl_lightning.packages import defines
from pstl_lightning.search.randomness import reseed
from pstl_lightning.seeding import run_seed
from pstl_lightning.transfer import evaluation
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.data import for_trainer, load_data
from pstl_lightning.transfer.failures import first_meeting
from pstl_lightning.transfer.replicate import build_module
from pstl_lightning.transfer.storage.export import WRITERS, export_program
from pstl_lightning.transfer.storage.folder import new_folder
from pstl_lightning.transfer.storage.formats import as_json
from pstl_lightning.transfer.storage.weights import Weights, export_safetensors
from pstl_lightning.transfer.trainers import lone_trainer

log = logging.getLogger(__name__)

_SUFFIX = re.compile(r"\.[A-Za-z]\w*")


def validate(config: Config) -> None:
    """Print what the module logs on the validation data, as JSON."""
    trainer, new_module, data = _restore(config, "validate")
    module = new_module()
    if not evaluation.can_validate(module, data):
        raise InputError("To validate, the model needs a validation_step and data a val_dataloader.")
    print(json.dumps(as_json(evaluation.validate(trainer, module, data)), indent=1))


def test(config: Config) -> None:
    """Print ``test`` and ``test_full`` as JSON, with all that the module logs on the full test set."""
    trainer, new_module, data = _restore(config, "test")
    module = new_module()
    headline = evaluation.Headline.of(config, module, data)
    if not headline.is_declared:  # The module was tried on a batch, which it may remember.
        module = new_module()
    scores = {"metric": headline.metric, **evaluation.test(trainer, module, data, headline)}
    if module_hooks(module).scores_in_conclude:
        reseed(run_seed(), "conclude")
        with tempfile.TemporaryDirectory() as folder:
            own = module_hooks(module).conclude(data, Path(folder)) or {}
        scores |= {name: own[name] for name in ("test", "test_full")}
    print(json.dumps(as_json({**scores, "logged": trainer.callback_metrics}), indent=1))


def predict(config: Config) -> None:
    """Write the columns that ``predict_step`` returns as CSV."""
    output = config.options.output
    path = None if output is None else Path(output).expanduser()
    if path is not None:
        if _SUFFIX.fullmatch(path.suffix) and path.suffix.lower() != ".csv" and not path.is_dir():
            raise InputError(f"--output: predict writes no {path.suffix} file. Give a .csv file or a folder.")
        path = _unused(path if path.suffix.lower() == ".csv" else path / "predictions.csv")
    trainer, new_module, data = _restore(config, "predict")
    module = new_module()
    if not defines(data, "predict_dataloader"):
        raise InputError(f"To predict, {type(data).__name__} needs a predict_dataloader.")
    columns: dict[str, list[Any]] = defaultdict(list)
    for batch in trainer.predict(module, datamodule=for_trainer(data, trainer)) or ():
        for name, values in _columns(batch).items():
            columns[name] += values.tolist() if isinstance(values, Tensor | ndarray) else list(values)
    path = path or new_folder(f"{config.name}-predict") / "predictions.csv"
    write_csv(path, columns)
    print(f"Predictions: {path}")


def export(config: Config) -> None:
    """Write a checkpoint as safetensors, ONNX or a torch program, by the output's suffix."""
    checkpoint = Path(config.options.ckpt_path).expanduser()
    path = _unused(Path(config.options.output or checkpoint.with_suffix(".safetensors")).expanduser())
    suffixes = (".safetensors", *WRITERS)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--output: export cannot write {path.name}. End it in one of {listed(suffixes)}.")
    weights = Weights.read(checkpoint)
    module = _module_with(config, weights)
    if path.suffix.lower() in WRITERS:
        export_program(module, path)
        print(f"Model: {path}")
    else:
        export_safetensors(module, path, weights.seed)
        print(f"Weights: {path}")


def _unused(path: Path) -> Path:
    if path.exists():
        raise InputError(f"{path} already exists. Give another --output.")
    return path


def _module_with(config: Config, weights: Weights) -> LightningModule:
    try:
        return build_module(config, weights)
    except InputError as error:
        if "model" in config.implied.values() and weights.stamp:
            raise _needs_its_config(weights) from error
        raise


def _needs_its_config(weights: Weights) -> InputError:
    """The config is never taken unasked, because it names classes to import."""
    configs = (folder / "config.yaml" for folder in weights.path.parents if (folder / "run.json").exists())
    return InputError(
        f"{weights.path} needs the config of the run that saved it. "
        f"Add --config {next(configs, 'RUN/config.yaml')}."
    )


def _restore(
    config: Config, stage: str
) -> tuple[Trainer, Callable[[], LightningModule], LightningDataModule]:
    """Return a Trainer, a function that builds the checkpoint's module, and the data on its split."""
    weights = Weights.read(Path(config.options.ckpt_path).expanduser())
    if (
        "data" in config.implied.values()
        and weights.stamp
        and weights.checkpoint.keys().isdisjoint(config.implied)
    ):
        raise _needs_its_config(weights)  # It would be scored on the quickstart's digits.
    # Another seed's split would test on samples that these weights were trained on.
    seed = config.options.seed_everything if weights.seed is None else weights.seed
    if seed != config.options.seed_everything and stage != "predict":
        log.info("Splitting the data with seed %d, which trained this checkpoint.", seed)
    trainer = lone_trainer(config)
    stages = [stage] if stage == "predict" else ["fit", stage]
    _, data = load_data(config, seed, trainer, stages, with_source=False)
    state = weights.checkpoint.get(type(data).__qualname__)
    if state is not None and weights.stamp.get("stage") != "source":
        data.load_state_dict(state)

    def new_module() -> LightningModule:
        reseed(seed, "module", "")
        module = _module_with(config, weights)
        evaluation.check_kinds(module, data)
        if stage != "predict":
            with first_meeting(module, data):
                module_hooks(module).attach_to(data)
        return module

    return trainer, new_module, data


def _columns(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    if not isinstance(batch, Tensor) or batch.ndim == 0:
        raise InputError("To write a CSV file, predict_step must return a tensor or a dict of columns.")
    table = batch.reshape(len(batch), -1).T
    return {"prediction" + (f"_{i}" if len(table) > 1 else ""): column for i, column in enumerate(table)}
