"""One W&B run per method and seed. Without a ``WandbLogger`` in the config, wandb is never imported."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from pstl_lightning.callbacks.history import Point
from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.options import Config, blame
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.storage.formats import as_json, read_json, write_json


class Tracker:
    """Log through a ``WandbLogger`` with these ``arguments``, or do nothing if they are None.

    No Trainer gets that logger: methods share stages, and a Trainer would log to only one of their runs.
    """

    def __init__(self, config: Config, arguments: dict[str, Any] | None) -> None:
        self._config = config
        self._arguments = arguments
        self._run: Any = None
        self._folder = self._place = Path()
        self._steps: dict[str, int] = {}
        self._defined: set[str] = set()

    @contextmanager
    def track(self, folder: Path, place: Path, row: Row, seed: int) -> Iterator[None]:
        """Open the run of ``row``, whose files lie in ``place``. A resume continues it."""
        if self._arguments is None:
            yield
            return
        self._folder, self._place, self._defined = folder, place, set()
        sent = place / "wandb.json"
        self._steps = read_json(sent)["steps"] if sent.exists() else {}
        self._run = self._open(dict(self._arguments), row, seed)
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            self._run.finish(exit_code=exit_code)
            self._run = None

    def _open(self, arguments: dict[str, Any], row: Row, seed: int) -> Any:
        from wandb.errors import Error

        experiment = read_json(self._folder / "run.json")["id"]
        name = f"{row.folder}-seed{seed}"
        # A sweep's agent names the run, and reads the result from it.
        swept = self._config.command == "fit" and "WANDB_SWEEP_ID" in os.environ
        identifier = os.environ.get("WANDB_RUN_ID") if swept else None
        identifier = identifier or f"{arguments.get('id') or arguments.get('version') or experiment}-{name}"
        settings = self._config.resolved() | {"method": row.method, "strategy": row.strategy, "seed": seed}
        settings["seed_everything"] = seed
        if arguments.get("save_dir") in (None, "."):
            arguments["save_dir"] = self._folder
        group = f"{self._folder.name}-{experiment}"
        arguments = {"group": group, "job_type": row.method, "settings": {"quiet": True}, **arguments}
        arguments |= {"id": identifier, "version": None, "log_model": False, "config": settings}
        arguments["name"] = "-".join(filter(None, (arguments.get("name"), name)))
        if arguments.pop("offline", False):
            arguments["mode"] = "offline"
        try:
            with blame("trainer.logger"):
                return WandbLogger(**arguments).experiment
        except Error as error:
            raise InputError(
                f"W&B cannot start: {error} Run wandb login, or set WANDB_MODE=offline."
            ) from error

    def log(self, curve: str, point: Point) -> None:
        """Log a point under ``curve/``, against that curve's own axis."""
        if self._run is None:
            return
        prefix = curve.replace(".", "_")  # W&B takes a dot in an axis's name for nesting.
        axis = f"{prefix}/{'generation' if curve == 'search' else 'epoch'}"
        values = {f"{prefix}/{name}": value for name, value in point.items()}
        values[axis] = self._steps[curve] = values.pop(f"{prefix}/step")
        for name in sorted(values.keys() - self._defined):
            self._run.define_metric(name, step_metric=None if name == axis else axis)
            self._defined.add(name)
        self._run.log(values)

    def replay(self, curves: Mapping[str, list[Point]]) -> None:
        """Log what this run lacks of a finished stage, which it may share with another method."""
        if self._run is None:
            return
        for curve, points in curves.items():
            for point in points:
                if point["step"] > self._steps.get(curve, 0):
                    self.log(curve, point)
        write_json(self._place / "wandb.json", {"id": self._run.id, "steps": self._steps})

    def conclude(self, result: Mapping[str, Any]) -> None:
        """Log the final scores and the pictures, and the checkpoints if ``log_model`` asks for them."""
        if self._run is None or self._arguments is None:
            return
        import wandb

        scores = {name: value for name, value in as_json(result).items() if isinstance(value, int | float)}
        pictures = {
            f"pictures/{path.stem}": wandb.Image(str(path)) for path in sorted(self._place.glob("*.png"))
        }
        self._run.log(scores | pictures)
        log_model = self._arguments.get("log_model")
        if log_model and "checkpoint" in result:
            artifact = wandb.Artifact(f"model-{self._run.id}", type="model", metadata=scores)
            artifact.add_file(str(self._folder / result["checkpoint"]), name="model.ckpt")
            for stage, folder in result["stages"].items() if log_model == "all" else ():
                artifact.add_file(str(self._folder / folder / "model.ckpt"), name=f"{stage}.ckpt")
            self._run.log_artifact(artifact)
