"""What a sentence-transformers model says about itself, read from its files without that library."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pstl_lightning.errors import InputError

FILES = [
    "modules.json",
    "sentence_*config.json",
    "config_sentence_transformers.json",
    "*_Pooling/*",
    "*_Dense/*",
]
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""In the order in which their results are joined."""


@dataclass(frozen=True)
class SentenceModel:
    """The defaults describe a plain Hugging Face model, which is read by the mean of its tokens."""

    is_one: bool = False
    subfolder: str = ""
    """Where the Hugging Face model lies."""
    modes: list[str] = field(default_factory=lambda: ["mean"])
    pools_prefix: bool = True
    dense_folders: list[Path] = field(default_factory=list)
    normalize: bool = False
    prefix: str | None = None
    window: int | None = None
    lower_case: bool = False

    @classmethod
    def read(cls, folder: Path, name: str) -> "SentenceModel":
        modules = _json(folder / "modules.json")
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        is_own = all(module["type"].startswith("sentence_transformers.") for module in modules)
        if is_own and kinds in ([], ["Transformer"]):
            return cls()
        normalize = kinds[-1] == "Normalize"
        dense = len(kinds) - 2 - normalize
        if not is_own or kinds != ["Transformer", "Pooling", *["Dense"] * dense, *["Normalize"] * normalize]:
            raise InputError(
                f"backbone: {name} is made of {', '.join(module['type'] for module in modules)}. Choose one "
                "with only sentence-transformers' own Transformer, Pooling, Dense and Normalize."
            )
        folders = [folder / module["path"] for module in modules]
        pooling = _json(folders[1] / "config.json")
        modes = pooling.get("pooling_mode") or [mode for key, mode in _OLD_MODES.items() if pooling.get(key)]
        settings = _json(folders[0] / "sentence_bert_config.json")
        return cls(
            is_one=True,
            subfolder=modules[0]["path"],
            modes=[modes] if isinstance(modes, str) else modes or ["mean"],
            pools_prefix=pooling.get("include_prompt", True),
            dense_folders=folders[2 : 2 + dense],
            normalize=normalize,
            prefix=_prefix(_json(folder / "config_sentence_transformers.json")),
            window=settings.get("max_seq_length"),
            lower_case=settings.get("do_lower_case", False),
        )

    def dense_layers(self) -> list[dict[str, Any]]:
        """Return the arguments of each ``Dense``."""
        return [
            {
                "inputs": config["in_features"],
                "outputs": config["out_features"],
                "bias": config.get("bias", True),
                "activation": config.get("activation_function", "Tanh").rpartition(".")[2],
                "residual": config.get("use_residual", False),
            }
            for config in (_json(folder / "config.json") for folder in self.dense_folders)
        ]

    def dense_weights(self) -> dict[str, Tensor]:
        """Return the state dict of the dense layers in a row."""
        layers = enumerate(map(_weights, self.dense_folders))
        return {f"{at}.{name}": tensor for at, weights in layers for name, tensor in weights.items()}


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _prefix(settings: dict[str, Any]) -> str | None:
    """Return the model's default prompt, or else the one that it has for classification."""
    prompts: dict[str, str] = {name.lower(): text for name, text in (settings.get("prompts") or {}).items()}
    return prompts.get((settings.get("default_prompt_name") or "classification").lower())


def _weights(folder: Path) -> dict[str, Tensor]:
    if (path := folder / "model.safetensors").exists():
        return safetensors.torch.load_file(path)
    return dict(torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True))
