"""The settings that live in objects and in no config: a module's rate, a loader's batch size, a fitness."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from pstl_lightning.transfer.fingerprints import digest

Settings = dict[str, str]
"""A short text for each dotted path. Texts and arrays are held as digests, because they may be private."""

_HASHED, _EMPTY = "#", "empty"
_MOST_ITEMS, _DEEPEST = 64, 12
_OURS = "pstl_lightning"
_CODE = f"code for Python {sys.version_info.major}.{sys.version_info.minor}"
"""Another Python compiles the same source differently, and so has another key."""


def settings_of(value: Any, path: str) -> Settings:
    """Return what ``value`` holds, at paths under ``path``. Data sets and weights are left out."""
    return dict(_walk(value, path, {}, 0))


def optimizer_settings(module: LightningModule) -> Settings:
    """Return the rates and the like of the user's own optimizers, wherever the code takes them from."""
    if _is_users(module.configure_optimizers):
        with suppress(Exception):  # Many need a running Trainer.
            return settings_of(module.configure_optimizers(), "model.optimizer")
    return {}


def changes(before: Settings, now: Settings) -> list[str]:
    """Word each difference. An upgrade may add or drop an attribute, and a list that was empty is a log."""
    changed: list[str] = []
    for path in before:
        differs = before[path] not in (now.get(path, before[path]), _EMPTY)
        if differs and not any(path.startswith(f"{outer}.") for outer in changed):
            changed.append(path)
    return [
        f"{path} differs"
        if _HASHED in before[path] + now[path]
        else f"{path} was {before[path]} and is {now[path]}"
        for path in changed
    ]


def hashed(value: Any) -> str:
    """Return a setting's text for what is long or private."""
    return _HASHED + digest(value)[:16]


def _walk(value: Any, path: str, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, str]]:
    if (text := _as_text(value)) is not None:
        yield path, text
        return
    is_skipped = isinstance(value, Dataset | DataLoader | nn.Parameter | ModuleType)
    if is_skipped or id(value) in seen or depth > _DEEPEST:
        return
    seen[id(value)] = value  # Holding it keeps its id from being used again.
    text, parts = _opened(value)
    yield path, text
    for name, part in parts.items():
        yield from _walk(part, f"{path}.{name}", seen, depth + 1)


def _as_text(value: Any) -> str | None:
    """Return None for a value that has parts."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | Enum | torch.dtype):
        return str(value)
    if isinstance(value, int | float):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, str | bytes | PurePath):
        return hashed(str(value))
    if isinstance(value, torch.Tensor | np.ndarray) and not isinstance(value, nn.Parameter):
        return hashed(value)
    if isinstance(value, Set):
        return hashed(sorted(map(digest, value))) if value else _EMPTY
    if isinstance(value, list | tuple | Mapping) and not 0 < len(value) <= _MOST_ITEMS:
        return hashed(value) if value else _EMPTY
    return None


def _opened(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """Return what kind of thing ``value`` is, and its parts by name."""
    if isinstance(value, Mapping):
        plain = {key: part for key, part in value.items() if isinstance(key, str | int)}
        return hashed(sorted(map(str, plain))), plain
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}", dict(enumerate(value))
    if isinstance(value, partial):
        return "a partial", {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return "a method", {"function": value.__func__, "self": value.__self__}
    if isinstance(value, FunctionType):
        return _name(value), _function_parts(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return _name(value), {}
    if isinstance(value, Optimizer):
        groups = [{key: it for key, it in group.items() if key != "params"} for group in value.param_groups]
        return _name(type(value)), {
            f"{at}.{key}": it for at, own in enumerate(groups) for key, it in own.items()
        }
    return _name(type(value)), _attributes(value)


def _function_parts(function: FunctionType) -> dict[str, Any]:
    """Return what the function has captured. Of the user's own, also the code and the globals it names."""
    parts = {
        name: parameter.default
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
        if parameter.default is not parameter.empty
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            parts[name] = cell.cell_contents
    if _is_users(function, function.__code__.co_filename):
        codes = list(_nested(function.__code__))
        named = [name for code in codes for name in code.co_names if name in function.__globals__]
        parts |= {name: function.__globals__[name] for name in named}
        parts[_CODE] = digest([_instructions(code) for code in codes])
    return parts


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> list[Any]:
    constants = [
        sorted(map(repr, it)) if isinstance(it, frozenset) else repr(it)
        for it in code.co_consts
        if not isinstance(it, CodeType)
    ]
    return [code.co_code, code.co_names, constants]


def _attributes(owner: Any) -> dict[str, Any]:
    """Of a library's object, only the arguments that it keeps by name: the rest are its own business."""
    kind = type(owner)
    own = {name: it for name, it in getattr(owner, "__dict__", {}).items() if name not in _inherited()}
    layers: dict[str, Any] = {}
    if isinstance(owner, nn.Module):
        own |= dict(owner.named_buffers(recurse=False))
        layers = dict(owner.named_children())
    if _is_users(kind):
        own = _class_attributes(kind) | own
    elif kind.__module__.partition(".")[0] in (_OURS, "argparse", "types"):
        own = {name: it for name, it in own.items() if not name.startswith("_")}
    else:
        arguments = _arguments(kind)
        own = {name: it for name, it in own.items() if name in arguments}
    if hasattr(kind, "save_hyperparameters"):
        own |= {f"hparams.{name}": it for name, it in owner.hparams.items()}
    return own | layers


def _arguments(kind: Any) -> frozenset[str]:
    with suppress(ValueError):  # A compiled class may have no signature.
        return frozenset(inspect.signature(kind.__init__).parameters)
    return frozenset()


def _class_attributes(kind: type) -> dict[str, Any]:
    """Whole numbers and lists on a class are left out, since they are as often counters."""
    found: dict[str, Any] = {}
    for base in filter(_is_users, reversed(kind.__mro__)):
        for name, it in vars(base).items():
            is_code = name in ("__call__", "search_fitness")
            if is_code or (isinstance(it, float | str | tuple | torch.Tensor) and not name.startswith("_")):
                found[name] = it
    return found


@cache
def _inherited() -> frozenset[str]:
    """The attributes that torch and Lightning keep for themselves."""
    later = {"_hparams", "_hparams_initial", "_hparams_name"}
    return frozenset({*vars(LightningModule()), *vars(LightningDataModule()), *later})


def _is_users(value: Any, file: str | None = None) -> bool:
    module = str(getattr(value, "__module__", ""))
    file = file or getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in {_OURS, *sys.stdlib_module_names} and "-packages" not in file


def _name(value: Any) -> str:
    """Our own classes may be renamed, and the config names those that the user chose."""
    is_ours = str(getattr(value, "__module__", "")).partition(".")[0] == _OURS
    return "built in" if is_ours else str(getattr(value, "__name__", type(value).__name__))
