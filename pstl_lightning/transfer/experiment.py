"""``fit`` and ``compare``: run each row for each seed, and write the results."""

import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import product, starmap
from pathlib import Path
from typing import Any

from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer import evaluation
from pstl_lightning.transfer.comparison import Comparison, number
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.console import say
from pstl_lightning.transfer.jobs import count_jobs, in_processes, shared_locks
from pstl_lightning.transfer.launcher import Launcher, stop_on_signals
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.plan import RunPlan, choose_rows
from pstl_lightning.transfer.replicate import Replicate, Replicates, source_weights_path
from pstl_lightning.transfer.report.page import write_report
from pstl_lightning.transfer.resume import RESULT, check_seed, is_finished, note_seed
from pstl_lightning.transfer.stages import MODEL, Stage, copy_file, read_weights
from pstl_lightning.transfer.storage.checkpoints import save_module
from pstl_lightning.transfer.storage.folder import (
    check_output,
    claim_folder,
    keep_choices,
    resumed_folder,
    row_folder,
)
from pstl_lightning.transfer.storage.formats import read_json, write_json
from pstl_lightning.transfer.storage.weights import export_safetensors
from pstl_lightning.transfer.tracking import Tracker
from pstl_lightning.transfer.trainers import scoring_trainer

RowResult = dict[str, Any]
"""One entry of ``runs`` in ``results.json``."""
_REPORTED = ("validation", "learning_rate", "rate_factor", "untuned", "search")


def run(config: Config) -> Path | None:
    """Check all input, claim the folder, start the ranks and do whatever the folder still lacks.

    Return the folder, unless another process did the work.
    """
    launcher = Launcher(scoring_trainer(config))
    tracker = Tracker(config, launcher.is_first)
    if launcher.delegate(config):
        return None
    first_seed, weights = config.options.seed_everything, source_weights_path(config)
    seeds = range(first_seed, first_seed + (config.options.seeds if config.command == "compare" else 1))
    keep_choices(config)
    rows = choose_rows(config)
    with stop_on_signals(), ExitStack() as stack:
        replicates, settled = Replicates(config, rows), None
        if launcher.is_first:
            check_output(config, weights)
            plan = RunPlan.rehearse(replicates.of(first_seed), rows)
            if resumed := resumed_folder(config):  # Before anything is written, or a job adds a seed.
                check_seed(resumed, replicates.of(first_seed), plan.rows)
            settled = stack.enter_context(claim_folder(config, weights)), plan
        stack.enter_context(launcher.joined())
        settled = launcher.agree(settled)
        assert settled is not None
        experiment = Experiment(*settled, replicates, launcher, tracker)
        say(f"Run folder: {experiment.folder}")
        try:
            results = experiment.results(seeds)
            if launcher.is_first:
                experiment.finish(results)
        except (SystemExit, KeyboardInterrupt):
            folder = experiment.folder.as_posix()
            how = f"--resume true --output {shlex.quote(folder)}"
            how = f"resume=True, output={folder!r}" if config.args is None else how
            say(f"\nStopped. To go on, add: {how}", sys.stderr)
            raise
    return experiment.folder


@dataclass
class Experiment:
    """A run in progress. Every rank does each step, and rank 0 writes."""

    folder: Path
    plan: RunPlan
    replicates: Replicates
    launcher: Launcher
    tracker: Tracker
    _checked: int | None = None
    _locks: dict[Path, AbstractContextManager[Any]] = field(default_factory=dict)

    def results(self, seeds: range) -> list[RowResult]:
        """Run every row for every seed. Print and publish each result as it comes."""
        found: dict[tuple[int, int], RowResult] = {}
        with self._running(seeds) as finished:
            for result in finished:
                row = Row(result["method"], result["strategy"])
                found[result["seed"], self.plan.rows.index(row)] = result
                results = [found[key] for key in sorted(found)]
                self._announce(row, result)
                self._publish(results)
        return results

    def finish(self, results: list[RowResult]) -> None:
        """Write the report. After ``fit``, put the adapted model at the top of the folder."""
        if self.replicates.config.command == "compare":
            table = Comparison(self.plan.headline.metric, self.plan.headline.mode, results).as_text()
            say("\n".join(["", table, *self.plan.notes, ""]))
            self.tracker.report_to_sweep(self.folder, results, self.plan.monitor.mode)
        elif checkpoint := results[0].get("checkpoint"):
            weights = read_weights((self.folder / checkpoint).parent)
            copy_file(weights.path, self.folder / MODEL)
            module = self.replicates.of(results[0]["seed"]).module(weights)
            export_safetensors(module, self.folder / "model.safetensors", weights.seed)
            say(f"Model: {self.folder / MODEL}")
        say(f"Report: {write_report(self.folder)}")

    def _running(self, seeds: range) -> AbstractContextManager[Iterator[RowResult]]:
        cases = list(product(seeds, self.plan.rows))
        if (jobs := count_jobs(self.replicates.config, self.launcher.ranks)) == 1:
            return nullcontext(starmap(self._result, cases))
        stages = (self._stage_folder(seed, row, name) for seed, row in cases for name in row.stages)
        self._locks = shared_locks([self.folder, *stages])
        # Each job prepares its data on one thread, so that jobs which share a seed round alike.
        self.replicates.forget()
        return in_processes(self._result, seeds, self.plan.rows, jobs)

    def _alone_in(self, folder: Path) -> AbstractContextManager[Any]:
        return self._locks.get(folder, nullcontext())

    def _replicate(self, seed: int) -> Replicate:
        replicate = self.replicates.of(seed)
        if self._checked != seed:
            _ = replicate.record  # Every rank reads, in case reading moves a data set's own generator on.
            if self.launcher.is_first:
                with self._alone_in(self.folder):
                    check_seed(self.folder, replicate, self.plan.rows)
                    note_seed(self.folder, replicate, self.plan.rows)
            self._checked = seed
        return replicate

    def _result(self, seed: int, row: Row) -> RowResult:
        """Run ``row`` for one seed, unless an earlier attempt finished it."""
        replicate = self._replicate(seed)
        place = row_folder(self.folder, seed, row)
        if not self.launcher.agree(self.launcher.is_first and is_finished(self.folder, seed, row)):
            with self.tracker.track(self.folder, place, row, seed):
                found = (self._run_stages if row.stages else self._run_baseline)(replicate, row, place)
                if self.launcher.is_first:
                    result = {"method": row.method, "strategy": row.strategy, "seed": seed, **found}
                    result["folder"] = self._relative(place)
                    self.tracker.conclude(result, self.plan.monitor.mode)
                    write_json(place / RESULT, result)
            self.launcher.agree(None)
        return read_json(place / RESULT)

    def _announce(self, row: Row, result: RowResult) -> None:
        score = f"{self.plan.headline.metric} {number(result['test_full'])}"
        say(f"seed {result['seed']}  {row.label:<20} {score}  {result['seconds']:.1f} s")
        if self.replicates.config.command == "fit":
            for note in result.get("notes", ()):
                say(f"  {note}")

    def _publish(self, results: list[RowResult]) -> None:
        path = self.folder / "results.json"
        # A resumed run passes its finished rows again, and must not shorten the file meanwhile.
        if self.launcher.is_first and not (path.exists() and len(read_json(path)["runs"]) > len(results)):
            headline, notes = self.plan.headline, {"notes": self.plan.notes} if self.plan.notes else {}
            write_json(path, {"metric": headline.metric, "mode": headline.mode, **notes, "runs": results})

    def _stage_folder(self, seed: int, row: Row, name: str) -> Path:
        place = row_folder(self.folder, seed, row.owner(name))
        return (place.parent if name == "source" else place) / name

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _run_stages(self, replicate: Replicate, row: Row, place: Path) -> RowResult:
        weights = replicate.given if "source" in row.stages else None
        found: RowResult = {"seconds": 0.0, "notes": [], "stages": {}}
        for name in row.stages:
            if name == "source" and replicate.source is None:
                continue
            folder = self._stage_folder(replicate.seed, row, name)
            stage = Stage(
                name, row.owner(name), weights, folder, replicate, self.plan, self.launcher, self.tracker
            )
            with self._alone_in(folder):
                record = stage.run()
            weights = read_weights(folder)
            found["stages"][name] = self._relative(folder)
            found["notes"] += [*record.get("search", {}).pop("notes", ()), *record.get("notes", ())]
            if name == "source":
                found["source_seconds"] = record["seconds"]
            else:
                found["seconds"] += record["seconds"]
                found.pop("untuned", None)  # A later stage makes up for it.
                found |= {k: record[k] for k in _REPORTED if k in record}

        module = replicate.module(weights)
        trainer = scoring_trainer(
            replicate.config, replicate.seed, row.method, self.tracker.logger("test", place)
        )
        changed = module_hooks(module.to(trainer.strategy.root_device)).end_method(
            row.method, replicate.target
        )
        if changed or weights is None or row.stages[-1] == "source":
            checkpoint = place / MODEL
            save_module(trainer, module.cpu(), replicate.target, checkpoint)
        else:
            checkpoint = weights.path
        found = {**evaluation.test(trainer, module, replicate.target, self.plan.headline), **found}
        found["checkpoint"] = self._relative(checkpoint)
        if self.launcher.is_first and (conclude := overridden(module_hooks(module).conclude)):
            place.mkdir(parents=True, exist_ok=True)
            reseed(replicate.seed, "conclude")
            own = conclude(replicate.target, place) or {}
            seconds = found["seconds"] + own.get("seconds", 0.0)
            found |= {**own, "notes": [*found["notes"], *own.get("notes", ())], "seconds": seconds}
        return found

    def _run_baseline(self, replicate: Replicate, row: Row, place: Path) -> RowResult:
        if not self.launcher.is_first:
            return {}
        module = module_hooks(replicate.module(None))
        place.mkdir(parents=True, exist_ok=True)
        started = time.perf_counter()
        found = module.run_baseline(row.method, replicate.target, place)
        return {"seconds": time.perf_counter() - started, **found}
