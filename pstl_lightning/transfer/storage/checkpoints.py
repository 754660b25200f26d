"""Checkpoints that are written whole or not at all, and that load without running code."""

import io
import pickle
import zipfile
from pathlib import Path, PurePath
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

STAMP = "pstl_lightning"
"""The key under which a checkpoint holds its format, seed and stage."""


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


def read_checkpoint(path: Path, remedy: str) -> dict[str, Any]:
    """Load tensors and primitives. ``remedy`` ends the error for a damaged file."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load checks no checksum.
                if archive.testzip():
                    raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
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
