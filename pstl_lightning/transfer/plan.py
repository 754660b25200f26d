"""What a run will do, settled before any training so that bad input shows at once."""

from dataclasses import dataclass, replace
from pathlib import Path

from pytorch_lightning import LightningModule

from pstl_lightning.contracts import data_hooks, module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.transfer.baselines import draw_anew, loaded_weights, possible_heads
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.evaluation import Headline, Monitor, check_kinds, try_batch
from pstl_lightning.transfer.failures import first_meeting
from pstl_lightning.transfer.methods import Row, plan_rows
from pstl_lightning.transfer.replicate import COMPARED, STRATEGIES, Replicate, configured_strategy
from pstl_lightning.transfer.storage.folder import begun_metric
from pstl_lightning.transfer.trainers import fitting_trainer, stage_options


def choose_rows(config: Config) -> list[Row]:
    """Return the rows that ``fit`` or ``compare`` is asked for. A ``fit`` with no method gets one."""
    options, module = config.options, config.build("model")
    hooks = module_hooks(module)
    has_source = (
        options.get("source") or options.source_weights or hooks.pretrained or config.module_is_source
    )
    if config.command == "fit":
        options.method = options.method or hooks.default_method
        rows = plan_rows(module, [options.method], [configured_strategy(config)])
    else:
        known = list(dict.fromkeys([configured_strategy(config), *STRATEGIES]))
        strategies = list(dict.fromkeys(options.strategies or [configured_strategy(config), *COMPARED]))
        if unknown := [name for name in strategies if name not in known]:
            raise InputError(f"--strategies: there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
        rows = plan_rows(module, options.methods, strategies)
    for row in rows:
        if "source" in row.stages and not has_source:
            raise InputError(
                f"{row.method} starts from a source model. Give source or source_weights, or run scratch."
            )
    return rows


@dataclass(frozen=True)
class RunPlan:
    """The ``rows`` that can be run honestly, ``notes`` on the others, and what each stage is judged by.

    ``loaded`` names the parameters that the module does not draw at random, which ``scratch`` must.
    """

    rows: list[Row]
    notes: list[str]
    headline: Headline
    monitor: Monitor
    loaded: list[str]

    @classmethod
    def rehearse(cls, replicate: Replicate, rows: list[Row]) -> "RunPlan":
        """Build all that ``rows`` will need."""
        config, module = replicate.config, _meet_data(replicate)
        loaded, obstacles = [], {}
        if not overridden(module_hooks(module).fit_probe) and not possible_heads(module):
            obstacles = dict.fromkeys(("linear_probe", "lp_ft"), "it has no linear layer to fit")
        # A module that knows the stages starts anew by itself.
        if Row("scratch") in rows and not overridden(module_hooks(module).begin_stage):
            fresh = replicate.module(None)
            loaded = loaded_weights(fresh, replace(replicate, seed=replicate.seed + 1).module(None))
            try:
                draw_anew(fresh, loaded)
            except InputError as error:
                obstacles["scratch"] = f"it cannot start anew: {error}"
        notes = [
            f"{row.method} is left out for {type(module).__name__}, because {obstacles[row.method]}."
            for row in rows
            if row.method in obstacles
        ]
        if not (rows := [row for row in rows if row.method not in obstacles]):
            raise InputError(f"{' '.join(notes)} Choose another method.")

        for stage, row in dict.fromkeys((name, own.owner(name)) for own in rows for name in own.stages):
            generations = None
            if stage == "search":
                strategy = replicate.strategy(row)
                generations = strategy.generations
                replicate.search(strategy).check(module)
            options = stage_options(config, module, stage, row.method, generations)
            fitting_trainer(config, {**options, "logger": False}, [], Path(), replicate.seed, stage)
        headline = Headline.of(config, module, replicate.target, begun_metric(config))
        return cls(rows, notes, headline, Monitor.of(config, module, replicate.target), loaded)


def _meet_data(replicate: Replicate) -> LightningModule:
    """Return a module that has been adapted to the source and then to the target."""
    bare = replicate.config.build("model")
    for data in (replicate.data("source"), replicate.target):
        check_kinds(bare, data)
    with first_meeting(bare, replicate.data("source")):
        module = replicate.module(
            replicate.given, "source" if replicate.source is not None else None, "zero_shot"
        )
    hooks = module_hooks(module)
    with first_meeting(bare, replicate.target):
        hooks.adapt_to(replicate.target)
    if hooks.batch_kind and not data_hooks(replicate.target).batch_kind:
        try_batch("test", replicate.config, module, replicate.target)
    return module
