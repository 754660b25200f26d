"""The split that an earlier release drew for a seed, which today's code might draw otherwise."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.files import atomic_write
from pstl_lightning.packages import defines
from pstl_lightning.transfer.storage.checkpoints import STAMP, read_checkpoint

SETTINGS = "settings.json"
"""A seed that has this file noted its split there, or else keeps it in ``_SPLIT``."""
_SPLIT = "split.pt"

State = dict[str, Any]


def has_split(data: Any) -> bool:
    """Tell whether the DataModule's state is its split. A plain one's may be a place in a stream."""
    return isinstance(data, TransferDataModule) and defines(data, "load_state_dict")


def stored_split(seed_folder: Path, data: Any) -> State | None:
    """Return the state of ``data`` in a seed that an earlier release began, if a checkpoint holds it."""
    is_noted = (seed_folder / SETTINGS).exists()  # Asked first, because another job writes it last.
    if not has_split(data):
        return None
    paths = list(seed_folder.glob(_SPLIT))
    if not paths and not is_noted:
        paths = sorted(path for name in ("model", "last") for path in seed_folder.rglob(f"{name}.ckpt"))
    for path in paths:
        checkpoint = read_checkpoint(path, "Delete it and resume again, and its stage starts over.")
        if checkpoint.get(STAMP, {}).get("stage") != "source" and type(data).__qualname__ in checkpoint:
            return dict(checkpoint[type(data).__qualname__])
    return None


def keep_split(seed_folder: Path, data: Any, state: State) -> None:
    """Store a split where it outlasts the checkpoint that it came from."""
    with atomic_write(seed_folder / _SPLIT) as partial, partial.open("wb") as file:
        torch.save({type(data).__qualname__: state}, file)


def members(state: Any) -> Any:
    """Return who is in which part: the state without its fitted numbers, whose rounding varies."""
    if isinstance(state, Mapping):
        return {key: members(part) for key, part in state.items()}
    if isinstance(state, list | tuple):
        return list(map(members, state))
    is_fitted = isinstance(state, float) or (torch.is_tensor(state) and state.is_floating_point())
    return None if is_fitted else state


def same_split(stored: State, now: State) -> bool:
    """Tell whether two states hold the same indices. Their other entries change between releases."""
    indices = [key for key, part in members(stored).items() if torch.is_tensor(part) and key in now]
    return all(stored[key].tolist() == now[key].tolist() for key in indices)
