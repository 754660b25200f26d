"""One W&B run per method and seed. Without a ``WandbLogger`` in the config, wandb is never imported."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pytorch_lightning.loggers import WandbLogger

from pstl_lightning.callbacks.history import Point
from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.options import Config, blame
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.storage.checkpoints import read_checkpoint
from pstl_lightning.transfer.storage.formats import as_json, read_json, write_json

_SWEPT = ("objective", "validation", "test", "test_full", "seconds")


class Tracker:
    """Open each row's run, and give its stages their loggers. It does nothing if the config has no W&B."""

    def __init__(self, config: Config, is_first: bool) -> None:
        self._config, self._is_first, self._arguments = config, is_first, config.wandb or {}
        self._run: Any = None
        self._folder = self._place = Path()
        self._steps: dict[str, int] = {}
        self._defined: set[str] = set()

    @contextmanager
    def track(self, folder: Path, place: Path, row: Row, seed: int) -> Iterator[None]:
        """Open the run of ``row``, whose files lie in ``place``. A resume continues it."""
        if self._config.wandb is None or not self._is_first:
            yield
            return
        self._folder, self._place, self._defined = folder, place, set()
        self._steps = read_json(place / "wandb.json")["steps"] if (place / "wandb.json").exists() else {}
        arguments = self._run_arguments(f"{row.folder}-seed{seed}", row.method)
        arguments["config"] |= {"method": row.method, "strategy": row.strategy}
        arguments["config"] |= {"seed": seed, "seed_everything": seed}
        with self._opened(arguments, as_trial=self._config.command == "fit"):
            yield

    def report_to_sweep(self, folder: Path, results: Sequence[Mapping[str, Any]], monitor_mode: str) -> None:
        """Give a sweep's own run each method's means, since a comparison's rows have runs outside it."""
        if self._config.wandb is None or not _is_swept():
            return
        rows: dict[str, list[Mapping[str, Any]]] = {}
        for result in results:
            rows.setdefault(Row(result["method"], result["strategy"]).folder, []).append(
                _scores(result, monitor_mode)
            )
        means: dict[str, float] = {}
        for row, name in product(rows, _SWEPT):
            if all(name in run for run in rows[row]):
                keys = [self._key(row, name), *([self._key(name)] if len(rows) == 1 else [])]
                means |= dict.fromkeys(keys, statistics.fmean(run[name] for run in rows[row]))
        self._folder = folder
        with self._opened(self._run_arguments("compare", "compare"), as_trial=True):
            self._run.log(means)

    @contextmanager
    def _opened(self, arguments: dict[str, Any], as_trial: bool) -> Iterator[None]:
        """Open a run. Under a sweep it is the agent's own only ``as_trial``."""
        import wandb

        callers = wandb.run
        if _is_swept() and as_trial:  # The agent names the run, and reads the result from it.
            arguments["id"] = os.environ.get("WANDB_RUN_ID") or arguments["id"]
        if _is_swept():
            arguments["project"] = os.environ.get("WANDB_PROJECT") or arguments["project"]
        if callers is not None:
            arguments["reinit"] = "create_new"
        try:
            with blame("trainer.logger"), nullcontext() if as_trial else _outside_the_sweep():
                # Under a sweep's agent, the caller may have opened this very run.
                self._run = callers if callers and callers.id == arguments["id"] else wandb.init(**arguments)
        except wandb.Error as error:
            remedy = "Run wandb login, or set WANDB_MODE=offline."
            raise InputError(f"W&B cannot start: {error} {remedy}") from error
        exit_code = 1
        try:
            yield
            # Each Trainer adds its module's hyperparameters, which may have the same names.
            self._run.config.update(arguments["config"], allow_val_change=True)
            exit_code = 0
        finally:
            if self._run is not callers:
                self._run.finish(exit_code=exit_code)
            self._run = None

    def _run_arguments(self, name: str, job_type: str) -> dict[str, Any]:
        """Return what the configured logger would give ``wandb.init``. It would take over any open run."""
        experiment = read_json(self._folder / "run.json")["id"]
        given = {"save_dir": ".", **self._arguments, "log_model": False}
        given["save_dir"] = self._folder if given["save_dir"] in (None, ".") else given["save_dir"]
        own = WandbLogger(**given)._wandb_init | ({"mode": "offline"} if given.get("offline") else {})
        # Every trial of a sweep has the same configured id.
        own["id"] = _joined(experiment if _is_swept() else own["id"] or experiment, name)
        own["name"] = _joined(own["name"], name)
        own["config"] = self._config.resolved()
        group = f"{self._folder.name}-{experiment}"
        return {"group": group, "job_type": job_type, "settings": {"quiet": True}, **own}

    def logger(self, curve: str, folder: Path) -> WandbLogger | None:
        """Return a logger for a Trainer that works in ``folder``. Its keys begin with ``curve/step-``."""
        if self._config.wandb is None:
            return None
        prefix = self._key(curve, "step")
        if self._run is not None:
            self._run.define_metric(f"{prefix}-*", step_metric="trainer/global_step")
        own = {"experiment": self._run, "prefix": prefix, "save_dir": folder, "log_model": False}
        logger: WandbLogger = self._config.package.loggers.WandbLogger(**self._arguments | own)
        return logger

    def _key(self, *parts: str) -> str:
        # W&B takes a dot in an axis's name for nesting.
        return _joined(self._arguments.get("prefix"), "/".join([parts[0].replace(".", "_"), *parts[1:]]))

    def log(self, curve: str, point: Point) -> None:
        """Log an epoch's point under ``curve/``, against that curve's own axis."""
        if self._run is None:
            return
        axis = self._key(curve, "generation" if curve == "search" else "epoch")
        values = {self._key(curve, name): value for name, value in point.items() if name != "step"}
        values[axis] = self._steps[curve] = point["step"]
        for name in sorted(values.keys() - self._defined):
            self._run.define_metric(name, step_metric=None if name == axis else axis)
            self._defined.add(name)
        self._run.log(values)

    def replay(self, curves: Mapping[str, list[Point]]) -> None:
        """Log what this run lacks of a finished stage, because another method ran it."""
        if self._run is None:
            return
        for curve, points in curves.items():
            for point in points:
                if point["step"] > self._steps.get(curve, 0):
                    self.log(curve, point)
        write_json(self._place / "wandb.json", {"id": self._run.id, "steps": self._steps})

    def conclude(self, result: Mapping[str, Any], monitor_mode: str) -> None:
        """Log the final scores and the pictures, and the checkpoints if ``log_model`` asks for them."""
        if self._run is None:
            return
        import wandb

        scores = _scores(result, monitor_mode)
        pictures = {
            f"pictures/{png.stem}": wandb.Image(str(png)) for png in sorted(self._place.glob("*.png"))
        }
        self._run.log({self._key(name): value for name, value in (scores | pictures).items()})
        log_model = self._arguments.get("log_model")
        if log_model and "checkpoint" in result:
            name = self._arguments.get("checkpoint_name") or f"model-{self._run.id}"
            artifact = wandb.Artifact(name, type="model", metadata=scores)
            self._add_checkpoint(artifact, self._folder / result["checkpoint"], "model.ckpt")
            for stage, folder in result["stages"].items() if log_model == "all" else ():
                self._add_checkpoint(artifact, self._folder / folder / "model.ckpt", f"{stage}.ckpt")
            self._run.log_artifact(artifact)

    def _add_checkpoint(self, artifact: Any, path: Path, name: str) -> None:
        if anonymise := overridden(module_hooks(self._config.build("model")).anonymise):
            # add_file keeps a copy for a later sync, which older clients' new_file does not.
            with TemporaryDirectory() as folder:
                anonymous = Path(folder, name)
                torch.save(anonymise(read_checkpoint(path, "Delete it and resume again.")), anonymous)
                artifact.add_file(str(anonymous), name=name)
        else:
            artifact.add_file(str(path), name=name)


def _scores(result: Mapping[str, Any], monitor_mode: str) -> dict[str, float]:
    """Return a result's numbers, and as ``objective`` its validation score such that higher is better."""
    scores = {name: value for name, value in as_json(result).items() if isinstance(value, int | float)}
    if "validation" in scores:
        scores["objective"] = scores["validation"] if monitor_mode == "max" else -scores["validation"]
    return scores


def _is_swept() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


@contextmanager
def _outside_the_sweep() -> Iterator[None]:
    """While W&B knows of a sweep, it gives every run the agent's id, whatever ``init`` is told."""
    import wandb

    settings = wandb.setup().settings
    sweep = settings.sweep_id
    settings.sweep_id = None
    try:
        yield
    finally:
        settings.sweep_id = sweep


def _joined(prefix: str | None, name: str) -> str:
    return f"{prefix}-{name}" if prefix else name
