"""The version that every stored file carries, and the JSON files of a run."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write

FORMAT = 2
"""From 2 on, weights name their task. A reader of 1 would take several labels, or numbers, for classes."""


def check_format(version: object, path: Path) -> None:
    """Refuse a file that a later release wrote."""
    if not isinstance(version, int) or version > FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this release reads formats up to {FORMAT}. "
            "Upgrade pstl_lightning."
        )


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **as_json(record)}, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return what ``write_json`` was given."""
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and a resume will make it again.") from error
    check_format(version, path)
    return record


def as_json(value: Any) -> Any:
    """Return ``value`` in types that strict JSON has: arrays become lists, and NaN becomes None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, int | float | str) else str(value)
