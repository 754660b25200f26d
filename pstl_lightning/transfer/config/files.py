"""Find the config files that a command line names: the user's, the shipped ones and the quickstart."""

import codecs
import locale
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.short_names import CLASSES, no_such_class
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

log = logging.getLogger(__name__)

_TEMPLATES = ("quickstart.yaml", "images/folder.yaml")
"""The configs that give a model to a command line that names only their kind of data."""


def shipped_configs() -> Path:
    """Return the folder of shipped configs: inside an installed package, or beside a checked-out one."""
    package = Path(__file__).parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


@dataclass(frozen=True)
class CommandLine:
    """``args`` with each config's real path, and the task's ``name``.

    ``model`` is the class that they name last as the model, if any. Where no config was given, ``implied``
    has the sections that come from a shipped one, by their class's name.
    """

    args: list[str]
    name: str
    model: str
    implied: dict[str, str]


def resolve_configs(args: list[str]) -> CommandLine:
    """Find the configs that ``args`` name. A shipped task is the default."""
    resolved, files = [], []
    remaining = iter(args)
    for arg in remaining:
        option, equals, value = arg.partition("=")
        if option in ("-c", "--config"):
            files.append(_find(value if equals else next(remaining, "")))
            arg = _as_argument(files[-1])
        resolved.append(arg)

    tasks = [file for file in files if _read(file).keys() & {"model", "data"}]
    implied = {}
    if not tasks and not (_given(resolved, "model") and _given(resolved, "data")):
        tasks = [_template(_given(resolved, "data"))]
        files.insert(0, tasks[0])
        resolved.insert(0, _as_argument(tasks[0]))
        unasked = [section for section in ("model", "source", "data") if not _given(resolved, section)]
        implied = {name: section for section in unasked if (name := _class_in(_read(tasks[0]).get(section)))}
    models = [*(_class_in(_read(file).get("model")) for file in files), _given(resolved, "model")]
    model = next(filter(None, reversed(models)), "")
    return CommandLine(resolved, tasks[0].stem if tasks else "run", model, implied)


@contextmanager
def blaming_no_config(implied: Mapping[str, str], command: str) -> Iterator[None]:
    """Where an error is about a class that the user did not ask for, say that a config is missing."""
    try:
        yield
    except InputError as error:
        message = str(error)
        for name, section in implied.items():
            message = re.sub(rf"(pstl_lightning\.)?\b{name}\b", f"the default {section}", message)
        is_unknown_option = re.match(r'"(\w+)": Option .* is not accepted', message)
        if message == str(error) and not (is_unknown_option and is_unknown_option[1] in implied.values()):
            raise
        remedy = "Give your task's --config, or both --model and --data."
        if command not in ("fit", "compare"):
            remedy = "Give the run's config.yaml as --config."
        raise InputError(
            f"No --config was given, so a shipped example's was used. {remedy}\n{message}"
        ) from error


def _as_argument(path: Path) -> str:
    """jsonargparse reads a file in the system's encoding, which on Windows would garble accents."""
    text = path.read_bytes()
    is_misread = not text.isascii() and codecs.lookup(locale.getpreferredencoding(False)).name != "utf-8"
    return f"--config={yaml.safe_dump(_read(path), sort_keys=False) if is_misread else path}"


def _given(args: list[str], section: str) -> str:
    """Return the last class that ``args`` themselves give to a section."""
    found = ""
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        option, equals, value = arg.partition("=")
        if option.removesuffix(".class_path") == f"--{section}":
            found = value if equals else following
    try:
        return _class_in(yaml.safe_load(found)) or found
    except yaml.YAMLError:
        return found


def _class_in(section: Any) -> str:
    return str((section.get("class_path") if isinstance(section, dict) else section) or "")


def _template(data: str) -> Path:
    for name in _TEMPLATES:
        path = shipped_configs() / name
        if not data or _class_in(_read(path)["data"]) == data.rpartition(".")[2]:
            if data:
                log.info("There is no --model, so the other options are those of configs/%s.", name)
            return path
    if data.isidentifier() and data not in CLASSES:
        raise InputError(f"--data: {no_such_class(data)}")
    raise InputError(f"--data {data} needs a model. Give --model too, or a --config that has one.")


def _find(name: str) -> Path:
    shipped = shipped_configs()
    for path in (Path(name).expanduser(), shipped / name.removeprefix("configs/")):
        if path.is_file():
            return path
    names = ", ".join(sorted(f"configs/{p.relative_to(shipped).as_posix()}" for p in shipped.rglob("*.yaml")))
    raise InputError(f"--config: there is no file {name!r}. Correct the path, or use one of {names}.")


class _Loader(yaml.SafeLoader):
    """It refuses what would drop settings unseen, or be refused later without its cause."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        counts = Counter(key.value for key in keys)
        for key in reversed(keys):
            where = f"line {key.start_mark.line + 1}"
            if counts[key.value] > 1:
                raise InputError(f"{where} gives {key.value} a second time. Merge the two.")
            own = key.value.partition(".")[0] in ("class_path", "init_args", "dict_kwargs")
            if "class_path" in counts and not own:
                raise InputError(f"{where} has {key.value} beside class_path. Put it under init_args.")
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_text(encoding="utf-8"), _Loader)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML. Correct it: {error}") from error
    if not content or not isinstance(content, dict):
        fault = "is not a config" if content else "is empty"
        raise InputError(f"{path} {fault}. It needs keys such as model, source and data.")
    check_format(content.get("format", FORMAT), path)
    return content
