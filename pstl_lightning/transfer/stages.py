"""Run a stage, or find it done. Each leaves ``model.ckpt`` and, last of all, ``stage.json``."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from pstl_lightning.callbacks.best_weights import BestWeights, copy_weights, is_better
from pstl_lightning.callbacks.history import History
from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.callbacks.reseed import ReseedEpochs
from pstl_lightning.callbacks.scale_rates import ScaleRates
from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.networks.loading import non_finite, require_finite
from pstl_lightning.search import Subspace
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer import baselines, evaluation, paired_test
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.failures import lightning_refusals
from pstl_lightning.transfer.launcher import Launcher
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.plan import RunPlan
from pstl_lightning.transfer.replicate import Replicate
from pstl_lightning.transfer.storage.checkpoints import save_module
from pstl_lightning.transfer.storage.formats import read_json, write_json
from pstl_lightning.transfer.storage.weights import Weights
from pstl_lightning.transfer.tracking import Tracker
from pstl_lightning.transfer.trainers import as_list, fitting_trainer, scoring_trainer, stage_options

MODEL, RECORD, LAST = "model.ckpt", "stage.json", "last.ckpt"

StageRecord = dict[str, Any]
"""A stage's ``seconds``, ``validation`` score, ``curves`` by name, and whatever else it has to say."""


def is_done(folder: Path) -> bool:
    """A trial that diverged leaves no model."""
    return (folder / RECORD).exists() and (
        (folder / MODEL).exists() or "diverged" in read_json(folder / RECORD)
    )


def read_weights(folder: Path) -> Weights:
    return Weights.read(folder / MODEL, "Delete it and resume again, and its stage starts over.")


def copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as unfinished:
        shutil.copyfile(source, unfinished)


@dataclass(frozen=True)
class Stage:
    """The stage ``name`` of ``row``, starting from the weights ``start``.

    A trial of the target stage has a learning ``rate``, or a ``factor`` on the module's own rates.
    """

    name: str
    row: Row
    start: Weights | None
    folder: Path
    replicate: Replicate
    plan: RunPlan
    launcher: Launcher
    tracker: Tracker
    rate: float | None = None
    factor: float | None = None

    @property
    def curve(self) -> str:
        is_trial = self.rate is not None or self.factor is not None
        return f"{self.name}_{self.folder.name}" if is_trial else self.name

    def run(self) -> StageRecord:
        work = {"probe": self._probe, "search": self._search, "target": self._target}
        record = self._once(lambda: self._converged(work.get(self.name, self._train)()))
        if self.launcher.is_first:
            for loser in self.folder.glob(f"lr*/{MODEL}"):
                loser.unlink()
        return record

    def _once(self, work: Callable[[], StageRecord]) -> StageRecord:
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

    def _converged(self, record: StageRecord) -> StageRecord:
        if "diverged" in record:
            raise InputError(
                f"The {self.name} stage of {self.row.label} diverged: {record['diverged']} is not finite. "
                "Lower the learning rate, and check the data for NaN."
            )
        return record

    def _module(self) -> LightningModule:
        module: Any = self.replicate.module(self.start, self.name, self.row.method)
        if self.row.method == "scratch" and self.plan.loaded:
            baselines.draw_anew(module, self.plan.loaded)
        if self.rate is not None:
            module.learning_rate = self.rate
        return module  # type: ignore[no-any-return]

    def _save(self, trainer: Trainer, module: LightningModule) -> None:
        require_finite(module, f"The weights from the {self.name} stage", "Check the data for NaN.")
        save_module(trainer, module, self.replicate.data(self.name), self.folder / MODEL)

    def _validate(self, module: LightningModule, curve: str) -> float | None:
        wandb = self.tracker.logger(curve, self.folder)
        # The module may train next, so whatever it caches must not be an inference tensor.
        trainer = scoring_trainer(self.replicate.config, wandb=wandb, inference_mode=False)
        logged = evaluation.validate(trainer, module, self.replicate.target)
        return self.launcher.agree(logged.get(self.plan.monitor.name))

    def _probe(self) -> StageRecord:
        started = time.perf_counter()
        module = self._module()
        if not (fit_probe := overridden(module_hooks(module).fit_probe)):
            return self._solve_head(module)
        trainer = scoring_trainer(self.replicate.config, self.replicate.seed, self.name)
        module.to(trainer.strategy.root_device)
        fit_probe(self.replicate.target)
        self._save(trainer, module.cpu())
        seconds = time.perf_counter() - started
        return {"seconds": seconds, "validation": self._validate(module, "probe"), "curves": {}}

    def _solve_head(self, module: LightningModule) -> StageRecord:
        """A search of the last layer alone, which leaves any taps out, is a regression on its inputs."""
        heads = baselines.possible_heads(module)
        for name in heads:
            module.get_parameter(name).requires_grad_(True)
        search = ParameterSearch(
            Subspace(layers=1, rebuild=False), parameters=heads, seed=self.replicate.seed
        )
        record = self._run_search(module, search, self._history())
        record["notes"] = record.pop("search")["notes"]
        if baselines.reads_one_token(module):
            record["untuned"] = "the head reads one token, and the mean of all often makes a better probe"
        return record

    def _search(self) -> StageRecord:
        history = self._history()
        return self._run_search(
            self._module(), self.replicate.search(self.replicate.strategy(self.row)), history
        )

    def _run_search(self, module: LightningModule, search: ParameterSearch, history: History) -> StageRecord:
        generations = search.strategy.generations
        options = stage_options(self.replicate.config, module, self.name, self.row.method, generations)
        self._save(self._fit(module, options, [search], history), module)
        return {
            "seconds": history.seconds,
            "validation": history.points[-1].get(self.plan.monitor.name) if history.points else None,
            "search": search.summary(),
            "curves": {self.name: history.points},
        }

    def _target(self) -> StageRecord:
        started = time.perf_counter()
        module = self._module()
        initial = self._validate(module, "target_start") if "source" in self.row.stages else None
        seconds = time.perf_counter() - started
        hooks, factors = module_hooks(module), self.replicate.config.options.rate_factors
        rates = list(dict.fromkeys(hooks.learning_rates or ()))
        knows_its_rate = hooks.learning_rates is not None or overridden(hooks.trainer_defaults)
        if rates or (list(factors) != [1] if factors else not knows_its_rate):
            del module, hooks
            record = self._try_rates(rates, initial) if rates else self._try_factors(factors, initial)
        else:
            # The same module trains, so that what it prepared in order to validate is paid for once.
            record = self._train(initial, module)
            if not knows_its_rate:
                record.setdefault("untuned", "it tried one learning rate")
        started = time.perf_counter()
        is_guarded = "search" in self.row.stages and not self.replicate.strategy(self.row).yields_to_training
        if is_guarded and "diverged" not in record and record["validation"] != initial:
            record |= self._unless_noise(initial, record["notes"])
        return {**record, "seconds": seconds + record["seconds"] + time.perf_counter() - started}

    def _try_rates(self, rates: list[float], initial: float | None) -> StageRecord:
        trials = {rate: self._trial(f"lr{rate}", initial, rate=rate) for rate in rates}
        best = self._best(trials)
        return {**self._keep(trials, best, f"lr{best}"), "learning_rate": best}

    def _try_factors(self, factors: list[float] | None, initial: float | None) -> StageRecord:
        trials: dict[float, StageRecord] = {}
        for factor in map(float, factors or baselines.widening_grid(partial(self._best, trials))):
            trials[factor] = self._trial(f"lrx{factor}", initial, factor=factor)
            if "untuned" in trials[factor]:  # Further trials could not be told from it.
                break
        best = self._best(trials)
        record = {**self._keep(trials, best, f"lrx{best}"), "rate_factor": best}
        if factors is None and baselines.is_outermost(best):
            record["untuned"] = f"its best rate, {best:g} times its own, was the furthest tried"
        return record

    def _trial(self, name: str, initial: float | None, **choice: Any) -> StageRecord:
        trial = replace(self, folder=self.folder / name, **choice)
        return trial._once(lambda: trial._train(initial))

    def _best(self, trials: dict[float, StageRecord]) -> float:
        """If all have diverged, the lowest rate is nearest to one that would not."""
        scores = {key: trial["validation"] for key, trial in trials.items() if "diverged" not in trial}
        return baselines.best_of(scores, self.plan.monitor.mode) if scores else min(trials)

    def _keep(self, trials: dict[float, StageRecord], best: float, name: str) -> StageRecord:
        if self.launcher.is_first and "diverged" not in trials[best]:
            copy_file(self.folder / name / MODEL, self.folder / MODEL)
        return {
            **trials[best],
            "seconds": sum(trial["seconds"] for trial in trials.values()),
            "curves": {name: points for trial in trials.values() for name, points in trial["curves"].items()},
        }

    def _unless_noise(self, initial: float | None, notes: list[str]) -> StageRecord:
        """Put the searched weights back if the validation samples cannot tell the trained ones from them."""
        config, data = self.replicate.config, self.replicate.target
        searched = paired_test.validation_fitness(config, self.replicate.module(self.start), data)
        if self.launcher.agree(searched is None):
            return {}
        weights = read_weights(self.folder)
        trained = paired_test.validation_fitness(config, self.replicate.module(weights), data)
        if self.launcher.agree(
            searched is None or trained is None or paired_test.improves(trained, searched)
        ):
            return {}
        module = self.replicate.module(weights)
        module.load_state_dict(self.replicate.module(self.start).state_dict())
        self._save(scoring_trainer(config, self.replicate.seed, self.name), module)
        note = (
            "Training gained no more than noise on the validation samples, so the searched weights were kept."
        )
        return {"validation": initial, "notes": [*notes, note]}

    def _train(self, initial: float | None = None, module: LightningModule | None = None) -> StageRecord:
        """Fit by gradients. ``initial`` is the validation score of the starting weights, if they compete."""
        history, config = self._history(), self.replicate.config
        module = self._module() if module is None else module
        untrained = None if initial is None else copy_weights(module)
        monitor, mode = self.plan.monitor.name, self.plan.monitor.mode
        options = stage_options(config, module, self.name, self.row.method)
        best = BestWeights(monitor, mode, options.get("keep_last", False) and not options["patience"])
        scale = None if self.factor is None else ScaleRates(self.factor)
        callbacks = [ReseedEpochs(self.replicate.seed, self.name), best, *as_list(scale)]
        stopping = config.package.callbacks.EarlyStopping
        stops_itself = any(isinstance(own, stopping) for own in as_list(options.get("callbacks")))
        if (patience := options["patience"]) is not None and not stops_itself:
            callbacks.append(stopping(monitor, mode=mode, patience=patience, strict=False))
        trainer = self._fit(module, options, callbacks, history)

        score, diverged = self.launcher.agree((best.score, next(iter(non_finite(module)), None)))
        record: StageRecord = {"validation": None, "notes": [], "curves": {self.curve: history.points}}
        kept_start = untrained is not None and not is_better(score, initial, mode)
        if diverged and (kept_start or self.launcher.agree(best.weights is None)):
            return {**record, "seconds": history.seconds, "diverged": diverged}
        if weights := untrained if kept_start else best.weights:
            module.load_state_dict(weights)
        self._save(trainer, module)
        if kept_start:
            record["notes"].append("No epoch validated better than the starting weights, so those were kept.")
        elif score is None:
            record["notes"].append(
                f"The {self.name} stage logged no finite {monitor}, so its last epoch was kept."
            )
        if score is None and monitor not in trainer.callback_metrics:
            record["untuned"] = "validation logged no loss or accuracy to choose by, and no monitor was given"
        elif scale and not scale.scaled:
            record["untuned"] = "its optimizer has no learning rate to vary"
        return {**record, "seconds": history.seconds, "validation": initial if kept_start else score}

    def _history(self) -> History:
        return History(self.folder / LAST, partial(self.tracker.log, self.curve))

    def _fit(
        self, module: LightningModule, options: dict[str, Any], callbacks: list[Callback], history: History
    ) -> Trainer:
        config, data, folder = self.replicate.config, self.replicate.data(self.name), self.folder
        if not options.get("enable_checkpointing", True):
            history.path = None
        if not evaluation.can_validate(module, data):
            options["limit_val_batches"] = 0
        wandb, callbacks = self.tracker.logger(self.curve, folder), [*callbacks, history]
        trainer = fitting_trainer(config, options, callbacks, folder, self.replicate.seed, self.name, wandb)
        last = folder / LAST if self.launcher.agree((folder / LAST).exists()) else None
        reseed(self.replicate.seed, "fit", self.name)
        with lightning_refusals():
            trainer.fit(module, datamodule=for_trainer(data, trainer), ckpt_path=last, weights_only=True)
        return trainer
