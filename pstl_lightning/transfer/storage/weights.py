"""Weights into and out of a module: our checkpoints, other people's, and safetensors."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from pytorch_lightning import LightningModule
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.transfer.storage.checkpoints import STAMP, read_checkpoint
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

_FORMAT_KEY = f"{STAMP}_format"
"""Other libraries read ``format`` in a safetensors file as the framework's name."""


@dataclass(frozen=True)
class Weights:
    """A weights file. ``checkpoint`` holds at least a ``state_dict``."""

    path: Path
    checkpoint: dict[str, Any]
    metadata: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, remedy: str = "Copy it again, or give another file.") -> "Weights":
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give a checkpoint or a safetensors file.")
        if path.suffix.lower() == ".safetensors":
            return cls._read_safetensors(path, remedy)
        content = read_checkpoint(path, remedy)
        checkpoint = content if "state_dict" in content else {"state_dict": content}
        tensors = checkpoint["state_dict"]
        if not isinstance(tensors, dict) or not any(isinstance(value, Tensor) for value in tensors.values()):
            raise InputError(f"{path} holds no named weights. Give a checkpoint or a saved state_dict.")
        return cls(path, checkpoint)

    @classmethod
    def _read_safetensors(cls, path: Path, remedy: str) -> "Weights":
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
            tensors = safetensors.torch.load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is cut off, damaged or not a safetensors file. {remedy}") from error
        version = metadata.get(_FORMAT_KEY, str(FORMAT))
        check_format(int(version) if version.isdecimal() else version, path)
        return cls(path, {"state_dict": tensors}, metadata)

    @property
    def stamp(self) -> dict[str, Any]:
        """The format, seed and stage of one of our checkpoints. Empty for any other file."""
        return dict(self.checkpoint.get(STAMP, {}))

    def load_into(self, module: LightningModule) -> None:
        """Give ``module`` these weights, and whatever shape it saved with them."""
        importer = None if self.stamp else overridden(module_hooks(module).import_weights)
        try:
            if not importer or "pytorch-lightning_version" in self.checkpoint:
                # A Lightning checkpoint of some other module may still hold a network that this one knows.
                with suppress(*(KeyError, RuntimeError, InputError) if importer else ()):
                    return self._restore(module)
            assert importer is not None
            importer(copy.deepcopy(self.checkpoint["state_dict"]), self.metadata)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        except (KeyError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"The weights in {self.path} do not fit this {type(module).__name__}. "
                f"Configure the model that they were trained with. ({cause})"
            ) from error

    def _restore(self, module: LightningModule) -> None:
        # The hook may edit the checkpoint or keep its tensors, and later stages read it again.
        checkpoint = copy.deepcopy(self.checkpoint)
        if "pytorch-lightning_version" in checkpoint:
            module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)


def export_safetensors(module: LightningModule, path: Path) -> None:
    """Write the weights in a form that loads without this package."""
    tensors, metadata = module_hooks(module).export_weights()
    # The format has no shared or strided tensors.
    separate = {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in tensors.items()
        if isinstance(value, Tensor)
    }
    content = safetensors.torch.save(separate, {"format": "pt", **metadata, _FORMAT_KEY: str(FORMAT)})
    with atomic_write(path) as partial:
        partial.write_bytes(content)
