"""The supervised module for texts: a backbone, its tokenizer, and its weights in and out."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from pstl_lightning.contracts import Exportable
from pstl_lightning.datamodules.texts.datamodule import TextDataModule
from pstl_lightning.errors import InputError, require_between
from pstl_lightning.modules.supervised.metadata import stored_names
from pstl_lightning.modules.supervised.module import SupervisedModule
from pstl_lightning.modules.supervised.schedule import LAYER_NORM_RATES
from pstl_lightning.networks.backbones.texts.backbone import TextBackbone
from pstl_lightning.networks.backbones.texts.network import HEAD, TextNetwork
from pstl_lightning.networks.backbones.texts.published import Published, read_published
from pstl_lightning.networks.backbones.texts.tokens import Text, TextTokenizer
from pstl_lightning.networks.taps import add_taps, is_tap, without_idle_taps
from pstl_lightning.seeding import seeded
from pstl_lightning.tasks.goals import Goal

log = logging.getLogger(__name__)

DEFAULT_BACKBONE = "intfloat/e5-small-v2"
MAX_TOKENS = 4096
_LEAST_TOKENS = 16
_MOST_TOKENS = 1_000_000
_TEXTS = "text_network"


class TextModule(SupervisedModule):
    """A text backbone for any task. ``TextClassifier`` describes the options.

    Nothing is read from the hub until the data needs a tokenizer, and saved weights bring their own.
    """

    batch_kind = "texts"
    id_column = "row"
    network: TextNetwork

    def __init__(
        self,
        goal: Goal,
        backbone: str,
        pretrained: bool,
        max_tokens: int,
        prefix: str | None,
        pairs: bool,
        learning_rates: list[float] | None,
        learning_rate: float | None,
        taps: bool,
    ) -> None:
        super().__init__(goal, LAYER_NORM_RATES if pretrained else None, learning_rates, learning_rate)
        require_between(_LEAST_TOKENS, _MOST_TOKENS, max_tokens=max_tokens)
        self.max_tokens = max_tokens
        self.pairs = pairs
        self._name = backbone
        self._prefix = prefix
        self._taps = taps
        self._backbone: TextBackbone | None = None

    @property
    def head_names(self) -> Sequence[str]:
        return f"{HEAD}.weight", f"{HEAD}.bias"

    @property
    def backbone(self) -> TextBackbone:
        if self._backbone is None:
            self._backbone = self._published.backbone
        return self._backbone

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.backbone.tokenizer, self.max_tokens)

    @cached_property
    def _published(self) -> Published:
        return read_published(self._name, self._prefix)

    def forward(
        self,
        input_ids: Tensor | Sequence[Text],
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        """Return (texts, outputs) for (texts, any length) tokens, or for a list of texts or of pairs."""
        if not self.task.names:
            raise InputError("The network is not built yet. Pass classes=, or call adapt_to(datamodule).")
        if not isinstance(input_ids, Tensor):
            return self.forward(**self._tokenize(input_ids))
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if token_type_ids is None and self.pairs:
            raise InputError("The network reads pairs of texts. Give it their token_type_ids too.")
        outputs: Tensor = self.task(self.network.read(input_ids, mask, token_type_ids))
        return outputs

    def _tokenize(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        if isinstance(texts, str) or any(isinstance(text, str) == self.pairs for text in texts):
            raise InputError(f"Give the network a list of {'pairs of texts' if self.pairs else 'texts'}.")
        encoded = [self.tokenizer.encode(text) for text in texts]
        if any(map(self.tokenizer.is_cut, texts, encoded)):
            log.warning(f"Only a long text's first {self.max_tokens:,} tokens are read. See max_tokens.")
        return {name: tensor.to(self.device) for name, tensor in self.tokenizer.pad(encoded).items()}

    # The data

    def setup(self, stage: str) -> None:
        self._follow_columns(self.trainer.datamodule)  # type: ignore[attr-defined]
        super().setup(stage)

    def _prepare(self, datamodule: LightningDataModule) -> None:
        self._follow_columns(datamodule)
        super()._prepare(datamodule)

    def _follow_columns(self, datamodule: LightningDataModule | None) -> None:
        if not isinstance(datamodule, TextDataModule) or datamodule.pairs == self.pairs:
            return
        if self.task.names:
            wanted = "pairs of texts. Give two columns" if self.pairs else "single texts. Give one column"
            raise InputError(f"text_column: the network was built for {wanted}, or use another model.")
        self.pairs = datamodule.pairs

    # Weights in and out

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_TEXTS] = self._network_metadata()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _TEXTS not in checkpoint:
            raise InputError(
                f"This is no checkpoint of a {type(self).__name__}. Give a text model's own, or a Hugging "
                "Face folder as backbone."
            )
        before = self._backbone, self.pairs, len(self.task.names)
        super().on_load_checkpoint(checkpoint)
        self._adopt(checkpoint[_TEXTS], checkpoint["state_dict"])
        # A network that fits stays, because a resumed stage already trains it.
        if (self._backbone, self.pairs, len(self.task.names)) != before:
            self._build_to_load(len(self.task.names))

    def import_weights(self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """Take the weights of a file from ``export_weights``."""
        names = stored_names(metadata, len(state_dict.get(self.head_names[0], ())))
        if names is None or "text_backbone" not in metadata:
            raise InputError(
                f"These are not the weights of a {type(self).__name__}. To start from a Hugging Face model, "
                "give its folder as backbone."
            )
        self._adopt(metadata, state_dict)
        self._build_to_load(len(names))
        self.network.load_state_dict(state_dict)
        self._name_outputs(names)
        self._import_metadata(metadata)

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the network's tensors, and metadata that says how to build it and read its outputs."""
        metadata = self._network_metadata() | self._weights_metadata()
        return without_idle_taps(self.network.state_dict()), metadata

    def export_model(self) -> Exportable:
        """Return the network from tokens to logits or numbers. It cuts long texts into windows itself."""
        if torch.__version__ < "2.11":  # It cannot trace a number of windows that depends on the data.
            raise InputError("This torch cannot export a text model to .onnx or .pt2. Upgrade it to 2.14.")
        long = "a b " * (self.network.framing.window * 3 // 4)  # A window and a half.
        texts = [("c", text) if self.pairs else text for text in (long, "d e f")]
        example = self.tokenizer.pad([self.tokenizer.encode(text) for text in texts])
        if not self.pairs:
            del example["token_type_ids"]
        metadata = {
            "backbone": self._public_name,
            "tokenizer": self.tokenizer.to_str(),
            "max_tokens": str(self.max_tokens),
        }
        return Exportable(self, example, [self.task.output_name], metadata | self.task.metadata())

    @property
    def _public_name(self) -> str:
        """The backbone's name, without the folders around one that lies on this machine."""
        path = Path(self._name).expanduser()
        return path.name if path.is_absolute() else self._name

    def _network_metadata(self) -> dict[str, str]:
        return {
            "backbone": self._public_name,
            "text_backbone": self.backbone.to_json(),
            "pairs": str(self.pairs).lower(),
        }

    def _adopt(self, saved: Mapping[str, str], weights: Mapping[str, Tensor]) -> None:
        """Take the backbone that saved weights were made with."""
        name = saved.get("backbone", "")
        if self._name != DEFAULT_BACKBONE and Path(name).name != Path(self._name).name:
            raise InputError(
                f"The weights are those of {name}, and not of {self._name}. Leave the model's backbone out."
            )
        if not self._taps and any(map(is_tap, without_idle_taps(weights))):
            raise InputError("The weights have taps, and would be wrong without them. Set taps to true.")
        self._name = name
        self._backbone = TextBackbone.from_json(saved["text_backbone"])
        self.pairs = saved.get("pairs") == "true"
        vars(self).pop("tokenizer", None)

    # Building

    def _build(self, outputs: int) -> None:
        with torch.inference_mode(False):
            self._use_network(self.backbone.build(outputs, self.pairs))

    def _build_to_load(self, outputs: int) -> None:
        with seeded("network"), torch.inference_mode(False):
            self._use_network(self.backbone.build(outputs, self.pairs, drawn=False))

    def _load_published(self) -> None:
        """Published weights have no head, so no output has a name."""
        with seeded("network"), torch.inference_mode(False):
            self._use_network(self._published.network(1, self.pairs))

    def _use_network(self, network: TextNetwork) -> None:
        if self._taps:
            add_taps(network, HEAD)
        self.network = network.to(self.device, self.dtype).train(self.training)  # type: ignore[arg-type]
