"""The run folder: one writer at a time, never overwritten, and resumed only with the same config."""

import itertools
import platform
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from pstl_lightning.errors import InputError
from pstl_lightning.files import file_digest
from pstl_lightning.transfer.config.moved_classes import with_current_paths
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.storage.formats import check_format, read_json, write_json, write_text

_LOCK = ".lock"
_PARTIAL = ".*.[0-9]*.partial"
"""What a kill leaves behind in the middle of an atomic write."""
_PACKAGES = ("pstl_lightning", "torch", "pytorch-lightning", "torchmetrics", "torchvision", "numpy")


def new_folder(name: str) -> Path:
    """Make a folder under ``runs/`` that no other process has."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def resumed_folder(config: Config) -> Path | None:
    """Return the folder of the run that is being resumed, if there is one."""
    options = config.options
    folder = Path(options.output).expanduser() if options.resume and options.output is not None else None
    return folder if folder and (folder / "run.json").exists() else None


def seed_folder(folder: Path, seed: int) -> Path:
    return folder / f"seed{seed}"


def row_folder(folder: Path, seed: int, row: Row) -> Path:
    return seed_folder(folder, seed) / row.folder


def check_output(config: Config, weights: Path | None) -> None:
    """Refuse an ``--output`` that holds anything but the run to resume. ``weights`` is ``source_weights``."""
    if config.options.output is None:
        if config.options.resume:
            raise InputError("--resume true needs the run's folder. Give it as --output.")
        return
    folder = Path(config.options.output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output: {folder} is a file. Give a new folder.")
    if not folder.exists() or all(path.name == _LOCK or path.match(_PARTIAL) for path in folder.iterdir()):
        return
    if not (folder / "run.json").exists():
        raise InputError(f"--output: {folder} holds files, and no run. Give a new or empty folder.")
    if not config.options.resume:
        raise InputError(f"--output: {folder} already holds a run. Give a new folder, or add --resume true.")
    if changes := _changes(folder, config, weights):
        raise InputError(
            f"Cannot resume {folder} with a changed config: {'; '.join(changes)}. "
            "Change that back, or give a new --output."
        )


@contextmanager
def claim_folder(config: Config, weights: Path | None) -> Iterator[Path]:
    """Yield the run's folder, with its config in it, locked until the block or the process ends."""
    output = config.options.output
    folder = new_folder(config.name) if output is None else Path(output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait, or give a new --output.") from None
    try:
        # Another run may have come and gone since the first check.
        check_output(config, weights)
        if not (folder / "run.json").exists():
            versions = {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
            about = {"id": secrets.token_hex(4), "command": config.command, "versions": versions}
            write_json(
                folder / "run.json", {**about, "source_weights_sha256": weights and file_digest(weights)}
            )
        stored = _stored_config(folder)
        if stored is None or any(stored.get(name) != config.options[name] for name in ("seeds", "mode")):
            write_text(folder / "config.yaml", yaml.safe_dump(config.resolved(), sort_keys=False))
        for leftover in folder.rglob(_PARTIAL):
            leftover.unlink()
        yield folder
    finally:
        lock.release()


def keep_choices(config: Config) -> None:
    """Give a resumed run the defaults that it began with, where today's could differ."""
    options = config.options
    folder = resumed_folder(config)
    if folder and (stored := _stored_config(folder)):
        if "method" in options and options.method is None:
            options.method = stored.get("method")
        if options.rate_factors is None and stored["rate_factors"] == [1.0]:
            options.rate_factors = [1.0]
        chosen = stored["model"].get("init_args", {}) if isinstance(stored.get("model"), dict) else {}
        for name, value in chosen.items():
            if options.model.get(f"init_args.{name}", value) is None and isinstance(value, int):
                options.model.init_args[name] = value


def begun_metric(config: Config) -> str | None:
    """Return the metric by which a resumed run's finished rows were scored."""
    folder = resumed_folder(config)
    if folder is None or not (folder / "results.json").exists():
        return None
    return str(read_json(folder / "results.json")["metric"])


def _stored_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.yaml"
    if not path.exists():
        return None
    try:
        stored = dict(yaml.safe_load(path.read_text(encoding="utf-8")))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged, so the run cannot be resumed. Give a new --output.") from error
    check_format(stored.get("format"), path)
    # Release 0.1.0 trained a plain module at its own rate alone.
    return {"rate_factors": [1.0], **with_current_paths(stored)}


def _changes(folder: Path, config: Config, weights: Path | None) -> list[str]:
    about = read_json(folder / "run.json")
    if about["command"] != config.command:
        return [f"the command was {about['command']} and is {config.command}"]
    if (stored := _stored_config(folder)) is None:
        if any(folder.glob("seed*")):
            raise InputError(
                f"{folder / 'config.yaml'} is missing, so the run cannot be resumed. Give a new --output."
            )
        return []
    stored["seeds"] = max(stored.get("seeds", 0), config.options.seeds)  # Seeds may be added.
    stored["mode"] = stored.get("mode") or config.options.mode  # So may a mode, which changes no score.
    before, now = _flatten(stored), _flatten(config.resolved())
    changed = [key for key in before if _differs(key, before[key], now.get(key))]
    if not changed:
        # Options that the classes have gained since must be at their defaults. Parsing imports the stored
        # classes, so it waits until they are known to be those of today's config.
        before = _flatten(config.resolved(stored))
        changed = [key for key in before | now if _differs(key, before.get(key), now.get(key))]
    changes = [f"{key} was {before.get(key)!r} and is {now.get(key)!r}" for key in changed]
    if not changes and about["source_weights_sha256"] != (weights and file_digest(weights)):
        return [f"the content of source_weights ({weights}) differs"]
    return changes[:5]


def _differs(key: str, before: Any, now: Any) -> bool:
    if before == now or key == "format":
        return False
    if not key.endswith(("class_path", "fitness")):
        return True
    return _named(before) is None or _named(before) is not _named(now)


def _named(path: Any) -> Any:
    """Return what an import path means. A stored config may be anyone's, so it imports only our modules."""
    module, _, name = str(path).rpartition(".")
    with suppress(ImportError, AttributeError, ValueError):
        is_ours = module.partition(".")[0] == "pstl_lightning"
        return getattr(import_module(module) if is_ours else sys.modules.get(module), name)
    return None


def _flatten(value: Any, path: str = "") -> dict[str, Any]:
    """Return the leaves by their dotted paths. A list of classes, such as the callbacks, is no leaf."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path.removeprefix("."): value}
    return {name: leaf for key in value for name, leaf in _flatten(value[key], f"{path}.{key}").items()}
