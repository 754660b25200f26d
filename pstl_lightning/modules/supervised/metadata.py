"""Read what a weights file's metadata says about its outputs and about the samples that it learnt from."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.errors import InputError
from pstl_lightning.networks.loading import CLASS_HINT


def stored_names(metadata: Mapping[str, str], outputs: int) -> list[str] | None:
    """Return the names of the file's outputs, or None if it does not say what they are."""
    if not outputs:
        return None
    if "classes" not in metadata:
        hinted = json_entry(metadata, CLASS_HINT)
        return list(hinted) if len(hinted) == outputs else None
    try:
        names = json.loads(metadata["classes"])
    except ValueError:
        names = None
    if not isinstance(names, list) or len(names) != outputs:
        raise InputError(
            f"The weights' metadata 'classes' is not a JSON list of {outputs} names. Correct or remove it."
        )
    return [str(name) for name in names]


def trained_on(metadata: Mapping[str, str]) -> Indices:
    """Return the samples' hashes that ``export_weights`` wrote. Other programs' files have none."""
    try:
        return np.frombuffer(bytes.fromhex(metadata.get("trained_on", "")), ">i8").astype(np.int64)
    except ValueError:
        return np.empty(0, np.int64)


def json_entry(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    """Return the JSON object under ``key``, or an empty one."""
    try:
        return dict(json.loads(metadata.get(key, "{}")))
    except (TypeError, ValueError):
        return {}
