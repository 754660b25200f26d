"""A built-in class's short name means that class, even if another package has one of the same name.

jsonargparse would look among whatever classes are imported, and importing every domain costs time.
"""

import difflib
import re
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader

from pstl_lightning import datamodules, modules
from pstl_lightning.transfer.config.moved_classes import with_current_paths

CLASSES = [*modules.__all__, *datamodules.__all__, "Greedy", "Readout", "Subspace"]
PARSER_MODE = "pstl_lightning"
"""YAML, with short names written out."""
_NAMES_A_CLASS = re.compile(r"class_path|(model|data|source|search)(\.class_path|\.help)?")


def expand_args(args: list[str]) -> list[str]:
    """Return a command line with its short names written out."""
    expanded = []
    for before, arg in zip(["", *args], args, strict=False):
        option, equals, value = arg.partition("=") if arg.startswith("--") else ("", "", arg)
        expanded.append(option + equals + _expand(value, (option or before).removeprefix("--")))
    return expanded


def no_such_class(name: str) -> str:
    """Return the message for a short name that is no built-in class's."""
    close = " or ".join(difflib.get_close_matches(name, CLASSES, cutoff=0.5)) or "a built-in one"
    return f"There is no class {name} for that option. Use {close}, or your own as module.Class."


def _expand(value: Any, option: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _expand(part, f"{option}.{key}".lstrip(".")) for key, part in value.items()}
    if not _NAMES_A_CLASS.fullmatch(option):
        return value
    return f"pstl_lightning.{value}" if value in CLASSES else with_current_paths(value)


set_loader(PARSER_MODE, lambda text: _expand(get_loader("yaml")(text)), (yaml.YAMLError,))
