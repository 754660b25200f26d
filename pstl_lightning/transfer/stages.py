"""Run a stage, or find it done. Each leaves ``model.ckpt`` and, last of all, ``stage.json``."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from tqdm import tqdm  # type: ignore[import-untyped]

from pstl_lightning.callbacks.best_weights import BestWeights, copy_weights, is_better
from pstl_lightning.callbacks.history import History, Point
from pstl_lightning.callbacks.reseed import ReseedEpochs
from pstl_lightning.contracts import module_hooks
from pstl_lightning.files import atomic_write
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer import evaluation
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.launcher import Launcher
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.storage.checkpoints import save_module
from pstl_lightning.transfer.storage.formats import read_json, write_json
from pstl_lightning.transfer.storage.weights import Weights
from pstl_lightning.transfer.task import Task
from pstl_lightning.transfer.tracking import Tracker
from pstl_lightning.transfer.trainers import fitting_trainer, listed, scoring_trainer, stage_options

MODEL, RECORD, LAST = "model.ckpt", "stage.json", "last.ckpt"

Record = dict[str, Any]
"""A stage's ``seconds``, ``validation`` score, ``curves`` by name, and whatever else it has to say."""


def is_done(folder: Path) -> bool:
    return (folder / RECORD).exists() and (folder / MODEL).exists()


def read_weights(folder: Path) -> Weights:
    return Weights.read(folder / MODEL, "Delete it and resume again, and its stage starts over.")


def copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as unfinished:
        shutil.copyfile(source, unfinished)


@dataclass(frozen=True)
class Stage:
    """The stage ``name`` of ``row``, starting from the weights ``start``, or its trial of one ``rate``."""

    name: str
    row: Row
    start: Weights | None
    folder: Path
    task: Task
    launcher: Launcher
    tracker: Tracker
    rate: float | None = None

    @property
    def curve(self) -> str:
        return self.name if self.rate is None else f"{self.name}_lr{self.rate}"

    def run(self) -> Record:
        work = {"probe": self._probe, "search": self._search, "target": self._tune}
        record = self._once(work.get(self.name, self._train))
        if self.launcher.is_first:
            for loser in self.folder.glob(f"lr*/{MODEL}"):
                loser.unlink()
        return record

    def _once(self, work: Callable[[], Record]) -> Record:
        if not self.launcher.agree(is_done(self.folder)):
            record = work()
            if self.launcher.is_first:
                write_json(self.folder / RECORD, record)
            self.launcher.agree(None)
        if self.launcher.is_first:
            (self.folder / LAST).unlink(missing_ok=True)
        record = read_json(self.folder / RECORD)
        self.tracker.replay(record["curves"])
        return record

    def _module(self) -> LightningModule:
        module: Any = self.task.module(self.start, self.name, self.row.method)
        if self.rate is not None:
            module.learning_rate = self.rate
        return module  # type: ignore[no-any-return]

    def _validate(self, module: LightningModule, curve: str) -> float | None:
        wandb = self.tracker.logger(curve, self.folder)
        # The module may train next, so whatever it caches must not be an inference tensor.
        trainer = scoring_trainer(self.task.config, wandb=wandb, inference_mode=False)
        logged = evaluation.validate(trainer, module, self.task.target)
        return self.launcher.agree(logged.get(module_hooks(module).monitor))

    def _probe(self) -> Record:
        started = time.perf_counter()
        module = self._module()
        trainer = scoring_trainer(self.task.config, self.task.seed, self.name)
        module_hooks(module.to(trainer.strategy.root_device)).fit_probe(self.task.target)
        save_module(trainer, module.cpu(), self.task.target, self.folder / MODEL)
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "validation": self._validate(module, "probe"), "curves": {}}

    def _search(self) -> Record:
        with self._history() as history:
            module, strategy = self._module(), self.task.strategy(self.row)
            search = self.task.search(strategy)
            config = self.task.config
            options = stage_options(config, module, self.name, self.row.method, strategy.generations)
            trainer = self._fit(module, options, [search], history)
        save_module(trainer, module, self.task.target, self.folder / MODEL)
        return {
            "seconds": history.seconds,
            "validation": history.points[-1].get(module_hooks(module).monitor) if history.points else None,
            "search": search.summary(),
            "curves": {"search": history.points},
        }

    def _tune(self) -> Record:
        """Train once for each learning rate, and keep what validates best, the starting weights included."""
        started = time.perf_counter()
        module = self._module()
        mode = module_hooks(module).monitor_mode
        initial = self._validate(module, "target_start") if "source" in self.row.stages else None
        rates = list(dict.fromkeys(module_hooks(module).learning_rates))
        seconds = time.perf_counter() - started
        if not rates:
            # The same module trains, so that what it prepared in order to validate is paid for once.
            record = self._train(initial, module)
            return {**record, "seconds": seconds + record["seconds"]}
        del module

        trials = {rate: self._trial(rate, initial) for rate in rates}
        best = rates[0]
        for rate, trial in trials.items():
            if is_better(trial["validation"], trials[best]["validation"], mode):
                best = rate
        if self.launcher.is_first:
            copy_file(self.folder / f"lr{best}" / MODEL, self.folder / MODEL)
        return {
            **trials[best],
            "learning_rate": best,
            "seconds": seconds + sum(trial["seconds"] for trial in trials.values()),
            "curves": {name: points for trial in trials.values() for name, points in trial["curves"].items()},
        }

    def _trial(self, rate: float, initial: float | None) -> Record:
        trial = replace(self, folder=self.folder / f"lr{rate}", rate=rate)
        return trial._once(lambda: trial._train(initial))

    def _train(self, initial: float | None = None, module: LightningModule | None = None) -> Record:
        """Fit by gradients. ``initial`` is the validation score of the starting weights, if they compete."""
        with self._history() as history:
            module = self._module() if module is None else module
            untrained = None if initial is None else copy_weights(module)
            monitor, mode = module_hooks(module).monitor, module_hooks(module).monitor_mode
            options = stage_options(self.task.config, module, self.name, self.row.method)
            best = BestWeights(monitor, mode, options.get("keep_last", False) and not options["patience"])
            callbacks = [ReseedEpochs(self.task.seed, self.name), best]
            stops_itself = any(isinstance(own, EarlyStopping) for own in listed(options.get("callbacks")))
            if (patience := options["patience"]) is not None and not stops_itself:
                callbacks.append(EarlyStopping(monitor, mode=mode, patience=patience, strict=False))
            trainer = self._fit(module, options, callbacks, history)

        score = self.launcher.agree(best.score)
        kept_start = untrained is not None and not is_better(score, initial, mode)
        if weights := untrained if kept_start else best.weights:
            module.load_state_dict(weights)
        save_module(trainer, module, self.task.data(self.name), self.folder / MODEL)
        notes = []
        if kept_start:
            notes.append("No epoch validated better than the starting weights, so those were kept.")
        elif score is None:
            notes.append(f"The {self.name} stage logged no finite {monitor}, so its last epoch was kept.")
        score, curves = initial if kept_start else score, {self.curve: history.points}
        return {"seconds": history.seconds, "validation": score, "notes": notes, "curves": curves}

    @contextmanager
    def _history(self) -> Iterator[History]:
        hidden = None if self.launcher.is_first else True  # None hides the bar unless a terminal shows it.
        with tqdm(desc=self.curve, unit=" epochs", leave=False, disable=hidden) as bar:

            def listener(point: Point) -> None:
                bar.update(point["step"] - bar.n)
                self.tracker.log(self.curve, point)

            yield History(self.folder / LAST, listener)

    def _fit(
        self, module: LightningModule, options: dict[str, Any], callbacks: list[Callback], history: History
    ) -> Trainer:
        data, folder = self.task.data(self.name), self.folder
        if not options.get("enable_checkpointing", True):
            history.path = None
        if not evaluation.can_validate(module, data):
            options["limit_val_batches"] = 0
        wandb = self.tracker.logger(self.curve, folder)
        trainer = fitting_trainer(options, [*callbacks, history], folder, self.task.seed, self.name, wandb)
        last = folder / LAST if self.launcher.agree((folder / LAST).exists()) else None
        reseed(self.task.seed, "fit", self.name)
        trainer.fit(module, datamodule=for_trainer(data, trainer), ckpt_path=last, weights_only=True)
        return trainer
