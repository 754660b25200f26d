"""What a seed notes when it begins, so that a resume can tell whether anything has changed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from pstl_lightning.contracts import data_hooks, module_hooks, overridden
from pstl_lightning.search.randomness import reseed
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.fingerprints import loaders_of, sample_digests, spread_digest
from pstl_lightning.transfer.settings import Settings, hashed, optimizer_settings, settings_of
from pstl_lightning.transfer.storage.splits import has_split, members

_FITTING = ("train_dataloader", "val_dataloader")
_HOOKS = {"data": (*_FITTING, "test_dataloader"), "source": _FITTING}
_WORDS = {"data": "data", "source": "source data"}
_ALWAYS_READ = 100_000
_LIMITS = {"limit_train_batches", "limit_val_batches", "limit_test_batches", "max_steps", "fast_dev_run"}


@dataclass
class SeedRecord:
    """``fingerprints`` are of what the config names but does not hold, under the words for each."""

    config: Config
    settings: Settings
    fingerprints: dict[str, str] = field(default_factory=dict)

    def add_data(self, section: str, data: Any) -> None:
        """Note the samples, groups, split and batches of the ``data`` or the ``source``."""
        by_hook = loaders_of(data, _HOOKS[section])
        for hook, own in by_hook.items():
            self.settings |= settings_of(list(map(_batching, own)), f"{section}.{hook}")
        loaders = [loader for own in by_hook.values() for loader in own]
        if has_split(data):
            self.settings[f"{section}.split"] = hashed(members(data.state_dict()))
        fingerprint = data_hooks(data).fingerprint()
        if fingerprint is None:
            # A run that limits its batches may have far more samples than it will ever read.
            data_sets: list[Any] = [loader.dataset for loader in loaders]
            is_limited = not _LIMITS.isdisjoint(self.config.trainer_options())
            every = not is_limited or sum(map(len, data_sets)) <= _ALWAYS_READ
            digests = [(len(samples), sample_digests(samples, every)) for samples in data_sets]
            self.settings[f"{section}.samples"] = hashed(digests)
            fingerprint = spread_digest(digests)
        self.fingerprints[_WORDS[section]] = fingerprint


def run_settings(config: Config) -> Settings:
    """Return the hyperparameters of the module and of the search. Call it before either has run."""
    first, second = (_module_settings(config) for _ in range(2))
    # What differs between two builds, such as the time, is no setting.
    found = {path: text for path, text in first.items() if second.get(path) == text}
    found |= settings_of(config.search_options().get("fitness"), "fitness")
    if config.args is None:
        found |= settings_of(config.build("search"), "strategy")
    return found


def _module_settings(config: Config) -> Settings:
    reseed("settings")
    module = config.build("model")
    # A command line's config holds every argument. A call's has only the objects.
    found = settings_of(module, "model") if config.args is None else {}
    if fitness := overridden(module_hooks(module).search_fitness):
        found |= settings_of(getattr(fitness, "__func__", fitness), "model.search_fitness")
    return found | optimizer_settings(module)


def _batching(loader: DataLoader[Any]) -> dict[str, Any]:
    groups = getattr(loader.dataset, "sample_groups", None)
    return {
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "sampler": loader.sampler if loader.batch_size else loader.batch_sampler,
        "groups": None if groups is None else _first_members(groups),
    }


def _first_members(groups: Any) -> Any:
    """Name each group by its first sample, so that renumbering changes nothing."""
    _, first, group = np.unique(np.asarray(groups), return_index=True, return_inverse=True)
    return first[group]
