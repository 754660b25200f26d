"""What one seed's stages are built from: the data, the module and the search."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningDataModule, LightningModule

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.contracts import module_hooks
from pstl_lightning.files import find_data
from pstl_lightning.networks.loading import require_finite
from pstl_lightning.search import Greedy, Readout, Strategy, Subspace
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer.config.options import Config, blame
from pstl_lightning.transfer.data import load_data
from pstl_lightning.transfer.fingerprints import digest
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.record import SeedRecord, run_settings
from pstl_lightning.transfer.settings import Settings, settings_of
from pstl_lightning.transfer.storage.folder import resumed_folder, seed_folder
from pstl_lightning.transfer.storage.splits import State, stored_split
from pstl_lightning.transfer.storage.weights import Weights
from pstl_lightning.transfer.trainers import scoring_trainer

STRATEGIES: dict[str, type[Strategy]] = {"Subspace": Subspace, "Greedy": Greedy, "Readout": Readout}
COMPARED = ("Subspace", "Greedy")
"""What ``compare`` runs unasked. Subspace hands over to Readout wherever that suits."""


def source_weights_path(config: Config) -> Path | None:
    given = config.options.source_weights
    return find_data(given, "source_weights") if given else None


def configured_strategy(config: Config) -> str:
    return str(config.options.search.class_path).rpartition(".")[2]


def build_module(config: Config, weights: Weights | None) -> LightningModule:
    """Return a fresh module with these weights, or else its own. They must be finite."""
    module: LightningModule = config.build("model")
    module.configure_model()
    if weights is not None:
        weights.load_into(module)
    require_finite(module, f"The weights of {type(module).__name__}", "Load those of a sound run.")
    return module


@dataclass(frozen=True)
class Replicate:
    """One seed's data. ``source`` is None when ``given`` weights or a pretrained module stand in for it."""

    config: Config
    seed: int
    source: LightningDataModule | None
    target: LightningDataModule
    given: Weights | None
    settings: Settings
    """The run's, and the attributes that a call's DataModules had when they were built."""
    stored_split: State | None
    """The target's split, where an earlier release began this seed."""

    @classmethod
    def load(cls, config: Config, seed: int, rows: list[Row], shared: Settings) -> "Replicate":
        transfers = any("source" in row.stages for row in rows)
        path = source_weights_path(config)
        given = Weights.read(path) if path and transfers else None
        trains_source = transfers and path is None and bool(config.options.get("source"))
        folder = resumed_folder(config)
        settings = dict(shared)
        split = None

        def on_built(section: str, data: Any) -> None:
            nonlocal split
            if config.args is None:
                settings.update(settings_of(data, section))
            if section == "data" and folder and (split := stored_split(seed_folder(folder, seed), data)):
                data.load_state_dict(split)

        trainer = scoring_trainer(config)
        source, target = load_data(config, seed, trainer, ("fit", "test"), trains_source, on_built)
        return cls(config, seed, source, target, given, settings, split)

    def data(self, stage: str) -> LightningDataModule:
        return self.source if stage == "source" and self.source is not None else self.target

    def module(self, start: Weights | None, stage: str | None = None, method: str = "") -> LightningModule:
        """Return a fresh module with the weights ``start``, ready for ``stage``, or else for scoring."""
        reseed(self.seed, "module", stage or "")
        module = build_module(self.config, start)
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
        with blame("search_options"):
            return ParameterSearch(strategy, seed=self.seed, **self.config.search_options())

    @cached_property
    def record(self) -> SeedRecord:
        """What a resume compares."""
        # Data that is prepared on first use would otherwise count in the first row's time.
        self.module(self.given)
        record = SeedRecord(self.config, dict(self.settings))
        record.add_data("data", self.target)
        if self.source is not None:
            record.add_data("source", self.source)
        if self.config.module_is_source and self.given is None:
            record.fingerprints["module's weights"] = digest(self.module(None).state_dict())
        return record


class Replicates:
    """A run's replicates, of which only the latest stays in memory."""

    def __init__(self, config: Config, rows: list[Row]) -> None:
        self.config, self._rows = config, rows
        self._settings = run_settings(config)
        self._latest: Replicate | None = None

    def of(self, seed: int) -> Replicate:
        if self._latest is None or self._latest.seed != seed:
            self.forget()
            self._latest = Replicate.load(self.config, seed, self._rows, self._settings)
        return self._latest

    def forget(self) -> None:
        self._latest = None
