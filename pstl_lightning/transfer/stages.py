"""Run a stage, or find it done. Each leaves ``model.ckpt`` and, last of all, ``stage.json``."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from tqdm import tqdm  # type: ignore[import-untyped]

from pstl_lightning.callbacks.best_weights import BestWeights, copy_weights, is_better
from pstl_lightning.callbacks.history import Journal, Point
from pstl_lightning.callbacks.reseed import ReseedEpochs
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
from pstl_lightning.transfer.trainers import fitting_trainer, own_callbacks, scoring_trainer, stage_options

MODEL, RECORD, LAST = "model.ckpt", "stage.json", "last.ckpt"

Record = dict[str, Any]
"""A stage's ``seconds``, ``validation`` score, ``curves`` by name, and whatever else it has to say."""


def is_done(folder: Path) -> bool:
    return (folder / RECORD).exists() and (folder / MODEL).exists()


def read_weights(folder: Path) -> Weights:
    return Weights.read(folder / MODEL, "Delete it and resume again, and its stage starts over.")


def copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as partial:
        shutil.copyfile(source, partial)


@dataclass(frozen=True)
class Stage:
    """The stage ``name`` of ``row``, starting from the weights ``start``."""

    name: str
    row: Row
    start: Weights | None
    folder: Path
    task: Task
    launcher: Launcher
    tracker: Tracker

    def run(self) -> Record:
        work: dict[str, Callable[[], Record]] = {
            "source": lambda: self._train(self.folder, "source"),
            "probe": self._probe,
            "search": self._search,
            "target": self._tune,
        }
        record = self._once(self.folder, work[self.name])
        if self.launcher.is_first:
            for loser in self.folder.glob(f"lr*/{MODEL}"):
                loser.unlink()
        return record

    def _once(self, folder: Path, work: Callable[[], Record]) -> Record:
        if not self.launcher.agree(is_done(folder)):
            record = work()
            if self.launcher.is_first:
                write_json(folder / RECORD, record)
            self.launcher.agree(None)
        if self.launcher.is_first:
            (folder / LAST).unlink(missing_ok=True)
        record = read_json(folder / RECORD)
        self.tracker.replay(record["curves"])
        return record

    def _module(self) -> LightningModule:
        return self.task.module(self.start, self.name, self.row.method)

    def _validate(self, module: LightningModule) -> float | None:
        logged = evaluation.validate(scoring_trainer(self.task.config), module, self.task.target)
        return self.launcher.agree(logged.get(evaluation.monitor_of(module)[0]))

    def _probe(self) -> Record:
        started = time.perf_counter()
        module: Any = self._module()
        trainer = scoring_trainer(self.task.config, self.task.seed, self.name)
        module.to(trainer.strategy.root_device).fit_probe(self.task.target)
        save_module(trainer, module.cpu(), self.task.target, self.folder / MODEL)
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "validation": self._validate(module), "curves": {}}

    def _search(self) -> Record:
        with self._journal(self.folder, "search") as journal:
            module, strategy = self._module(), self.task.strategy(self.row)
            search = self.task.search(strategy)
            options = stage_options(
                self.task.config, module, self.name, self.row.method, strategy.generations
            )
            trainer = self._fit(module, options, [search], journal, self.folder)
        save_module(trainer, module, self.task.target, self.folder / MODEL)
        return {
            "seconds": journal.seconds,
            "validation": journal.points[-1].get(evaluation.monitor_of(module)[0])
            if journal.points
            else None,
            "search": search.summary(),
            "curves": {"search": journal.points},
        }

    def _tune(self) -> Record:
        """Train once for each learning rate, and keep what validates best, the starting weights included."""
        started = time.perf_counter()
        module = self._module()
        mode = evaluation.monitor_of(module)[1]
        initial = self._validate(module) if "source" in self.row.stages else None
        rates = list(dict.fromkeys(getattr(module, "learning_rates", None) or ()))
        seconds = time.perf_counter() - started
        del module
        if not rates:
            record = self._train(self.folder, "target", None, initial)
            return {**record, "seconds": seconds + record["seconds"]}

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
        folder = self.folder / f"lr{rate}"
        return self._once(folder, lambda: self._train(folder, f"target_lr{rate}", rate, initial))

    def _train(
        self, folder: Path, curve: str, rate: float | None = None, initial: float | None = None
    ) -> Record:
        """Fit by gradients. ``initial`` is the validation score of the starting weights, if they compete."""
        with self._journal(folder, curve) as journal:
            module: Any = self._module()
            if rate is not None:
                module.learning_rate = rate
            untrained = None if initial is None else copy_weights(module)
            monitor, mode = evaluation.monitor_of(module)
            options = stage_options(self.task.config, module, self.name, self.row.method)
            best = BestWeights(monitor, mode, options.get("keep_last", False) and not options["patience"])
            callbacks = [ReseedEpochs(self.task.seed, self.name), best]
            stops_itself = any(isinstance(callback, EarlyStopping) for callback in own_callbacks(options))
            if options["patience"] is not None and not stops_itself:
                callbacks.append(
                    EarlyStopping(monitor, mode=mode, patience=options["patience"], strict=False)
                )
            trainer = self._fit(module, options, callbacks, journal, folder)

        score = self.launcher.agree(best.score)
        kept_start = untrained is not None and not is_better(score, initial, mode)
        if weights := untrained if kept_start else best.weights:
            module.load_state_dict(weights)
        save_module(trainer, module, self.task.data(self.name), folder / MODEL)
        notes = []
        if kept_start:
            notes.append("No epoch validated better than the starting weights, so those were kept.")
        elif score is None:
            notes.append(f"The {self.name} stage logged no finite {monitor}, so its last epoch was kept.")
        return {
            "seconds": journal.seconds,
            "validation": initial if kept_start else score,
            "notes": notes,
            "curves": {curve: journal.points},
        }

    @contextmanager
    def _journal(self, folder: Path, curve: str) -> Iterator[Journal]:
        hidden = None if self.launcher.is_first else True  # None hides the bar unless a terminal shows it.
        with tqdm(desc=curve, unit=" epochs", leave=False, disable=hidden) as bar:

            def listener(point: Point) -> None:
                bar.update(point["step"] - bar.n)
                self.tracker.log(curve, point)

            yield Journal(folder / LAST, listener)

    def _fit(
        self,
        module: LightningModule,
        options: dict[str, Any],
        callbacks: list[Callback],
        journal: Journal,
        folder: Path,
    ) -> Trainer:
        data = self.task.data(self.name)
        if not options.get("enable_checkpointing", True):
            journal.path = None
        if not evaluation.can_validate(module, data):
            options["limit_val_batches"] = 0
        trainer = fitting_trainer(options, [*callbacks, journal], folder, self.task.seed, self.name)
        last = folder / LAST if self.launcher.agree((folder / LAST).exists()) else None
        reseed(self.task.seed, "fit", self.name)
        trainer.fit(module, datamodule=for_trainer(data, trainer), ckpt_path=last, weights_only=True)
        return trainer
