"""The config of a Python call, whose objects the caller has already made."""

import copy
import inspect
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import PurePath
from typing import Any

from jsonargparse import Namespace
from torch import nn

from pstl_lightning.errors import InputError
from pstl_lightning.packages import PACKAGES, package_of
from pstl_lightning.transfer.config.options import NOT_STORED, Config, check_stage
from pstl_lightning.transfer.methods import TRAINED_STAGES
from pstl_lightning.transfer.storage.formats import FORMAT

_MODULES = tuple(package.LightningModule for package in PACKAGES)
_DATA = tuple(package.LightningDataModule for package in PACKAGES)


class CalledConfig(Config):
    """The arguments of ``compare``: ``objects`` by section, and the ``options`` that are plain values."""

    module_is_source = True

    def __init__(self, objects: dict[str, Any], options: dict[str, Any]) -> None:
        for name in ("seeds", "jobs", "patience"):
            is_unset = options[name] is None and name != "seeds"
            if not is_unset and not (isinstance(options[name], int) and options[name] > 0):
                raise InputError(f"{name} must be a whole number above 0, not {options[name]!r}.")
        if not isinstance(options["seed_everything"], Integral):
            raise InputError(f"seed must be a whole number, not {options['seed_everything']!r}.")
        for name in ("mode", "monitor_mode"):
            if options[name] not in (None, "max", "min"):
                raise InputError(f"{name} must be max or min, not {options[name]!r}.")
        for stage, given in objects["stages"].items():
            if stage not in TRAINED_STAGES:
                raise InputError(f"stages: there is no {stage!r}. Choose from {', '.join(TRAINED_STAGES)}.")
            check_stage(stage, given)
        self._objects, self._options = {**objects, "trainer": dict(objects["trainer"])}, options
        self._model, module = _fresh_modules(objects["model"])
        strategy = type(objects["search"]).__name__
        sections = {"search": Namespace(class_path=strategy), "source": objects["source"] is not None}
        known = Namespace(**options, **sections, strategies=[strategy])
        super().__init__(known, "compare", type(module).__name__, package_of(module))
        self.model_class = type(module)
        self._described = {"class": _name(module), "hparams": _describe(dict(module.hparams))}
        self._take_wandb()

    def resolved(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """Objects are described, so it is no config for the command line."""
        options = {name: value for name, value in self._options.items() if name not in NOT_STORED}
        objects = {name: _describe(value) for name, value in self._objects.items()}
        data = {name: self._objects[name] and _name(self._objects[name]) for name in ("data", "source")}
        now = {"format": FORMAT, **_describe(options), **objects, **data, "model": self._described}
        return now if stored is None else _updated(now, stored)

    def build(self, section: str) -> Any:
        given = self._objects[section]
        if section == "model":
            return self._model()
        if section == "search":
            return given
        data = given() if callable(given) else copy.copy(given)
        if not isinstance(data, _DATA):
            raise InputError(
                f"compare takes a LightningDataModule, or a function that builds one, not {_name(data)}. "
                "LightningDataModule.from_datasets makes one."
            )
        return data

    def search_options(self) -> dict[str, Any]:
        return dict(self._objects["search_options"])

    def trainer_options(self, stage: str | None = None) -> dict[str, Any]:
        given = self._objects["stages"].get(stage, {}) if stage else self._objects["trainer"]
        given = {"patience": None if stage else self.options.patience, **given}
        # A Trainer keeps its state in these.
        fresh = {name: copy.deepcopy(given[name]) for name in given.keys() & {"callbacks", "strategy"}}
        return {name: value for name, value in (given | fresh).items() if value is not None}

    def _take_wandb(self) -> None:
        """Set that logger aside: ``Tracker`` builds one for each stage, on the run of its method and seed."""
        trainer = self._objects["trainer"]
        loggers = trainer["logger"] if isinstance(trainer.get("logger"), list) else [trainer.get("logger")]
        for logger in loggers:
            if isinstance(logger, self.package.loggers.WandbLogger):
                trainer["logger"] = [other for other in loggers if other is not logger] or None
                own = ("offline", "log_model", "prefix", "checkpoint_name", "save_dir")
                self.wandb = {**logger._wandb_init, **{name: getattr(logger, f"_{name}") for name in own}}
                del self.wandb["dir"]


def _fresh_modules(given: Any) -> tuple[Callable[[], Any], Any]:
    """Return a function whose modules share no weights, so that no method trains another's; and a module."""
    if not callable(given):
        raise InputError(f"compare takes a function that builds the module, not {_name(given)}.")
    build = (lambda: given) if isinstance(given, nn.Module) else given
    one, other = build(), build()
    if not isinstance(one, _MODULES):
        raise InputError(f"compare needs a LightningModule, and got {_name(one)}.")
    if one is other or _storages(one) & _storages(other):
        return lambda: copy.deepcopy(build()), one
    return build, one


def _storages(module: nn.Module) -> set[int]:
    tensors = (*module.parameters(), *module.buffers())
    dense = (it for it in tensors if not (nn.parameter.is_lazy(it) or it.is_sparse))
    return {tensor.data_ptr() for tensor in dense} - {0}


def _name(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _describe(value: Any, depth: int = 0) -> Any:
    """Return plain types. An object is its class, with those of its arguments that it keeps by name."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _describe(part, depth) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(part, depth) for part in value]
    if inspect.isroutine(value) or isinstance(value, type) or depth > 1:
        return _name(value)
    kept = getattr(value, "__dict__", {})
    names = [name for name in inspect.signature(type(value).__init__).parameters if name in kept]
    return {"class": _name(value), **{name: _describe(kept[name], depth + 1) for name in names}}


def _updated(now: Any, stored: Any) -> Any:
    """An upgrade may add an argument to a class, and then only today's config has it."""
    if isinstance(now, dict) and isinstance(stored, dict):
        added = now if "class" in now else {}
        return added | {key: _updated(now.get(key), value) for key, value in stored.items()}
    return stored
