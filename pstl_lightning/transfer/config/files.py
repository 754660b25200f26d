"""Find the config files that a command line names: the user's, the shipped ones and the quickstart."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

log = logging.getLogger(__name__)

_TEMPLATES = ("quickstart.yaml", "images/folder.yaml")
"""The configs that give a model to a command line that names only their kind of data."""


def shipped_configs() -> Path:
    """Return the folder of shipped configs: inside an installed package, or beside a checked-out one."""
    package = Path(__file__).parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def resolve_configs(args: list[str]) -> tuple[list[str], str]:
    """Return ``args`` with each config's real path, and the task's name. A shipped task is the default."""
    resolved, files = [], []
    remaining = iter(args)
    for arg in remaining:
        option, equals, value = arg.partition("=")
        if option in ("-c", "--config"):
            files.append(_find(value if equals else next(remaining, "")))
            arg = f"--config={files[-1]}"
        resolved.append(arg)

    tasks = [file for file in files if _read(file).keys() & {"model", "data"}]
    if not tasks and not (_given(resolved, "model") and _given(resolved, "data")):
        tasks = [_template(_given(resolved, "data"))]
        resolved.insert(0, f"--config={tasks[0]}")
    return resolved, tasks[0].stem if tasks else "run"


def model_path(resolved: list[str]) -> str:
    """Return the class that resolved arguments name last as the model, or else an empty string."""
    files = [Path(arg.partition("=")[2]) for arg in resolved if arg.startswith("--config=")]
    named = [*(_class_in(_read(file).get("model")) for file in files), _given(resolved, "model")]
    return next(filter(None, reversed(named)), "")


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
