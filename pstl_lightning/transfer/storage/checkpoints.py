"""Checkpoints that are written whole or not at all, and that load without running code."""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePath
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from pstl_lightning.errors import InputError, enough_memory
from pstl_lightning.files import atomic_write
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

STAMP = "pstl_lightning"
"""The key under which a checkpoint holds its format, seed and stage."""
_VALUES = re.compile(
    r"(numpy|datetime)\..*|builtins\.(dict|list|tuple|int|float|str|bool|range|slice|frozenset)"
)
_OBJECTS = re.compile(r".*\._?[A-Z]\w*|collections\.defaultdict")
_USUAL_OBJECTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
"""Files from before torch 1.6 cannot be asked what they hold."""


class _Value:
    """Stands in for a NumPy value or a date, and keeps nothing of it."""

    def __init__(self, *args: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Object:
    """Stands in for any class, which is never imported. An instance's items and attributes go in a dict."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


class SafeCheckpointIO(TorchCheckpointIO):
    """Save and load every checkpoint of a stage's Trainer, those of the user's own callbacks too."""

    def __init__(self, seed: int, stage: str) -> None:
        self.stamp = {"format": FORMAT, "seed": seed, "stage": stage}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        checkpoint = {**checkpoint, STAMP: self.stamp}
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            # Objects are left out: modules are built from the config, so nothing here needs them.
            values = {k: str(v) if isinstance(v, PurePath) else v for k, v in checkpoint[key].items()}
            checkpoint[key] = {k: v for k, v in values.items() if _is_plain(v)}
        # Writing to a file, torch.save would turn a full disk into a message about stream positions.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        buffer.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(buffer):
            raise InputError(
                f"The checkpoint would hold {', '.join(sorted(unsafe))}, which cannot be loaded safely. "
                "Keep only tensors and primitives in state_dict and on_save_checkpoint."
            )
        with atomic_write(Path(path)) as partial:
            partial.write_bytes(buffer.getbuffer())

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path), "Delete it and resume again, and its stage starts over.")


def save_module(trainer: Trainer, module: LightningModule, data: LightningDataModule, path: Path) -> None:
    """Save the weights and the DataModule's state, whether or not ``trainer`` has run them."""
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer.datamodule = data  # type: ignore[attr-defined]
    trainer.save_checkpoint(path, weights_only=True)


def read_checkpoint(path: Path, remedy: str, stand_ins: bool = False) -> dict[str, Any]:
    """Load tensors and primitives. ``remedy`` ends the error for a damaged file.

    With ``stand_ins``, objects such as a script's arguments are passed over instead of refused.
    """
    foreign: list[str] = []
    try:
        with enough_memory(path):
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    # torch.load checks no checksum.
                    if archive.testzip():
                        raise zipfile.BadZipFile
                foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            names = {*foreign, *_USUAL_OBJECTS} if stand_ins else set()
            inert: list[Any] = [(_Value, name) for name in names if _VALUES.fullmatch(name)]
            inert += [
                (_Object, name) for name in names if _OBJECTS.fullmatch(name) and not _VALUES.fullmatch(name)
            ]
            with torch.serialization.safe_globals(inert):
                checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, InputError):
        raise
    except Exception as error:  # Unpickling a damaged file can raise nearly anything.
        if foreign or (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)):
            raise InputError(
                f"{path} holds Python objects, and loading those could run code. "
                "Save only its state_dict, or convert it to safetensors."
            ) from error
        raise InputError(f"{path} is cut off, damaged or not a checkpoint. {remedy}") from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path} holds no named weights. Give a checkpoint or a saved state_dict.")
    if STAMP in checkpoint:
        stamp = checkpoint[STAMP]
        check_format(stamp.get("format") if isinstance(stamp, dict) else stamp, path)
    return checkpoint


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
