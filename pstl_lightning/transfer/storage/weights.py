"""Weights into and out of a module: our checkpoints, other people's, and safetensors."""

import copy
import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from pytorch_lightning import LightningModule
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.errors import InputError, cause_of, enough_memory
from pstl_lightning.files import atomic_write
from pstl_lightning.networks.loading import CLASS_HINT, match_names, non_finite, require_finite
from pstl_lightning.transfer.storage.checkpoints import STAMP, read_checkpoint
from pstl_lightning.transfer.storage.formats import FORMAT, check_format

log = logging.getLogger(__name__)

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
_OTHER_STATE = re.compile(r"_extra_state$|^opt$|optim|sched|scaler|rng|criterion|metric|history|^\d+$")
CLASS_KEYS = ("classes", "class_names", "class_to_idx")
_FORMAT_KEY = f"{STAMP}_format"
"""Other libraries read ``format`` in a safetensors file as the framework's name."""
_SEED_KEY = f"{STAMP}_seed"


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
        content = read_checkpoint(path, remedy, stand_ins=True)
        tensors = _find_tensors(content, path)
        if tensors is None:
            raise InputError(
                f"{path} holds no named weights. Give a checkpoint or a saved state_dict: a whole pickled "
                "model is not loaded, since that could run code."
            )
        beside = {} if tensors is content else content
        return cls(path, {**beside, "state_dict": tensors}, _class_hint(beside))

    @classmethod
    def _read_safetensors(cls, path: Path, remedy: str) -> "Weights":
        try:
            with enough_memory(path), safe_open(path, framework="pt") as file:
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

    @property
    def seed(self) -> int | None:
        """The seed of the run that trained these weights, if it was one of ours."""
        exported = self.metadata.get(_SEED_KEY, "")
        return int(exported) if exported.isdecimal() else self.stamp.get("seed")

    def load_into(self, module: LightningModule) -> None:
        """Give ``module`` these weights, and whatever shape it saved with them."""
        # An observer's or a mask's buffers may be infinite by design.
        by_design = non_finite(module, buffers=True)
        try:
            with enough_memory("the weights"):
                self._load(module)
            require_finite(module, buffers_but=by_design)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"The weights in {self.path} do not fit this {type(module).__name__}. "
                f"Configure the model that they were trained with. ({cause_of(error)})"
            ) from error

    def _load(self, module: LightningModule) -> None:
        importer = None if self.stamp else overridden(module_hooks(module).import_weights)
        if importer and "pytorch-lightning_version" not in self.checkpoint:
            importer(copy.deepcopy(self.checkpoint["state_dict"]), self.metadata)
            return
        try:
            self._restore(module)
        except (KeyError, RuntimeError, InputError):
            # A Lightning checkpoint of some other module may still hold a network that this one knows.
            if not importer:
                raise
            importer(copy.deepcopy(self.checkpoint["state_dict"]), self.metadata)

    def _restore(self, module: LightningModule) -> None:
        # The hook may edit the checkpoint or keep its tensors, and later stages read it again.
        checkpoint = copy.deepcopy(self.checkpoint)
        if "pytorch-lightning_version" in checkpoint:
            module.on_load_checkpoint(checkpoint)
        tensors = checkpoint["state_dict"]
        renamed = match_names(tensors, module.state_dict())
        # Only the original carries the versions of its layers.
        module.load_state_dict(
            tensors if renamed.keys() == tensors.keys() else renamed, strict=module.strict_loading
        )
        if not module.strict_loading and renamed.keys().isdisjoint(module.state_dict()):
            raise KeyError("no name is the module's")


def _find_tensors(content: dict[Any, Any], path: Path) -> dict[str, Any] | None:
    """Return the state_dict, which is ``content`` itself or lies in it under any key."""
    keys = (
        ["state_dict"]
        if "state_dict" in content
        else [key for key in content if not _OTHER_STATE.search(str(key))]
    )
    inner = {
        key: found
        for key in keys
        if isinstance(content[key], dict) and (found := _find_tensors(content[key], path))
    }
    if not inner:
        named = all(isinstance(key, str) for key in content)
        return content if named and any(isinstance(value, Tensor) for value in content.values()) else None
    keys = [key for key in WEIGHT_KEYS if key in inner][:1] or list(inner)
    if len(keys) > 1:
        raise InputError(
            f"{path} holds weights under {' and '.join(map(str, keys))}. Save the ones that you want alone."
        )
    if averaged := [key for key in content if "ema" in str(key).split("_") and key not in keys]:
        log.info(f"{path}: using the weights under {keys[0]}, not their average under {averaged[0]}.")
    return inner[keys[0]]


def _class_hint(content: dict[str, Any]) -> dict[str, str]:
    """Return metadata with the class names that a training script saved beside its weights."""
    for names in map(content.get, CLASS_KEYS):
        if isinstance(names, dict) and all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return {CLASS_HINT: json.dumps(dict.fromkeys(names))}
    return {}


def export_safetensors(module: LightningModule, path: Path, seed: int | None = None) -> None:
    """Write the weights in a form that loads without this package, with the ``seed`` that trained them."""
    tensors, metadata = module_hooks(module).export_weights()
    if seed is not None:
        metadata = {**metadata, _SEED_KEY: str(seed)}
    # The format has no shared or strided tensors.
    separate = {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in tensors.items()
        if isinstance(value, Tensor)
    }
    content = safetensors.torch.save(separate, {"format": "pt", **metadata, _FORMAT_KEY: str(FORMAT)})
    with atomic_write(path) as partial:
        partial.write_bytes(content)
