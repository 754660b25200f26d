"""What one seed's stages are built from: the data, the module and the search."""

from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import LightningDataModule, LightningModule

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.contracts import module_hooks
from pstl_lightning.errors import InputError
from pstl_lightning.files import find_data
from pstl_lightning.search import Greedy, Strategy, Subspace
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer.config.options import Config, blame
from pstl_lightning.transfer.data import load_data
from pstl_lightning.transfer.evaluation import Headline
from pstl_lightning.transfer.methods import Row, plan_rows
from pstl_lightning.transfer.storage.weights import Weights
from pstl_lightning.transfer.trainers import fitting_trainer, scoring_trainer, stage_options

STRATEGIES: dict[str, type[Strategy]] = {"Subspace": Subspace, "Greedy": Greedy}


def source_weights_path(config: Config) -> Path | None:
    given = config.options.source_weights
    return find_data(given, "source_weights") if given else None


def configured_strategy(config: Config) -> str:
    return str(config.options.search.class_path).rpartition(".")[2]


def choose_rows(config: Config) -> list[Row]:
    """Return the rows that ``fit`` or ``compare`` runs for each seed."""
    options, module = config.options, config.build("model")
    if config.command == "fit":
        rows = plan_rows(module, [options.method], [configured_strategy(config)])
    else:
        known = list(dict.fromkeys([configured_strategy(config), *STRATEGIES]))
        strategies = list(dict.fromkeys(options.strategies or known))
        if unknown := [name for name in strategies if name not in known]:
            raise InputError(f"--strategies: there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
        rows = plan_rows(module, options.methods, strategies)
    has_source = options.get("source") or options.source_weights or module_hooks(module).pretrained
    for row in rows:
        if "source" in row.stages and not has_source:
            raise InputError(f"{row.method} starts from a source model. Give source or source_weights.")
    return rows


@dataclass(frozen=True)
class Task:
    """One seed's data. ``source`` is None when ``given`` weights or a pretrained module stand in for it."""

    config: Config
    seed: int
    source: LightningDataModule | None
    target: LightningDataModule
    given: Weights | None

    @classmethod
    def load(cls, config: Config, seed: int, rows: list[Row]) -> "Task":
        transfers = any("source" in row.stages for row in rows)
        path = source_weights_path(config)
        given = Weights.read(path) if path and transfers else None
        trains_source = transfers and path is None and bool(config.options.get("source"))
        source, target = load_data(config, seed, scoring_trainer(config), ("fit", "test"), trains_source)
        return cls(config, seed, source, target, given)

    def data(self, stage: str) -> LightningDataModule:
        return self.source if stage == "source" and self.source is not None else self.target

    def module(self, start: Weights | None, stage: str | None = None, method: str = "") -> LightningModule:
        """Return a fresh module with the weights ``start``, ready for ``stage``, or else for scoring."""
        reseed(self.seed, "module", stage or "")
        module: LightningModule = self.config.build("model")
        if start is not None:
            start.load_into(module)
        module_hooks(module).adapt_to(self.data(stage or ""))
        if stage:
            module_hooks(module).begin_stage(stage, method)
        return module

    def strategy(self, row: Row) -> Strategy:
        """Return the configured strategy, or another one with its defaults."""
        if row.strategy == configured_strategy(self.config):
            return self.config.build("search")  # type: ignore[no-any-return]
        return STRATEGIES[str(row.strategy)]()

    def search(self, strategy: Strategy) -> ParameterSearch:
        options = vars(self.config.build("search_options"))
        with blame("search_options"):
            return ParameterSearch(strategy, seed=self.seed, **options)

    def rehearse(self, rows: list[Row]) -> Headline:
        """Build all that ``rows`` will need, so that bad input shows before any training."""
        module = self.module(self.given, "source" if self.source is not None else None, "zero_shot")
        module_hooks(module).adapt_to(self.target)
        for stage, row in dict.fromkeys((name, own.owner(name)) for own in rows for name in own.stages):
            generations = None
            if stage == "search":
                strategy = self.strategy(row)
                generations = strategy.generations
                self.search(strategy).check(module)
            options = stage_options(self.config, module, stage, row.method, generations)
            fitting_trainer({**options, "logger": False}, [], Path(), self.seed, stage)
        return Headline.of(self.config, module, self.target)
