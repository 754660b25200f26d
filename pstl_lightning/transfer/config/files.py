"""Find the config files that a command line names: the user's, the shipped ones and the quickstart."""

from pathlib import Path
from typing import Any

import yaml

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.storage.formats import FORMAT, check_format


def shipped_configs() -> Path:
    """Return the folder of shipped configs: inside an installed package, or beside a checked-out one."""
    package = Path(__file__).parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def resolve_configs(args: list[str]) -> tuple[list[str], str]:
    """Return ``args`` with each config's real path, and the task's name. The quickstart is the default."""
    resolved, files = [], []
    remaining = iter(args)
    for arg in remaining:
        option, equals, value = arg.partition("=")
        if option in ("-c", "--config"):
            files.append(_find(value if equals else next(remaining, "")))
            arg = f"--config={files[-1]}"
        resolved.append(arg)

    tasks = [file for file in files if _read(file).keys() & {"model", "data"}]
    chosen = {arg.partition("=")[0].removesuffix(".class_path") for arg in resolved}
    if not tasks and not {"--model", "--data"} <= chosen:
        tasks = [shipped_configs() / "quickstart.yaml"]
        resolved.insert(0, f"--config={tasks[0]}")
    return resolved, tasks[0].stem if tasks else "run"


def _find(name: str) -> Path:
    shipped = shipped_configs()
    for path in (Path(name).expanduser(), shipped / name.removeprefix("configs/")):
        if path.is_file():
            return path
    names = ", ".join(sorted(f"configs/{p.relative_to(shipped).as_posix()}" for p in shipped.rglob("*.yaml")))
    raise InputError(f"--config: there is no file {name!r}. Correct the path, or use one of {names}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_text(encoding="utf-8")) or {}
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid YAML. Correct it: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a config. It needs keys such as model, source and data.")
    check_format(content.get("format", FORMAT), path)
    return content
