"""All that is needed to build a text network and feed it, as plain values that a checkpoint can hold."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.networks.backbones.texts.network import TextNetwork
from pstl_lightning.networks.backbones.texts.pooling import Pooler
from pstl_lightning.networks.backbones.texts.windows import Framing

_NAMES_CODE = ("auto_map", "custom_pipelines", "quantization_config")


@dataclass(frozen=True)
class TextBackbone:
    """An architecture with its tokenizer. It needs neither the hub nor the folder that it came from."""

    config: dict[str, Any]
    """The Hugging Face model's."""
    tokenizer: str
    """The JSON for ``tokenizers.Tokenizer.from_str``."""
    framing: dict[str, int]
    """The arguments of ``Framing``."""
    pooler: dict[str, Any]
    """The arguments of ``Pooler``, but for the channels."""
    embeds_sentences: bool
    """Whether it was trained so that texts can be compared by their embeddings."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, saved: str) -> "TextBackbone":
        try:
            return cls(**json.loads(saved))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The weights' description of their backbone is damaged ({cause_of(error)}). Save them again."
            ) from error

    def build(self, outputs: int, pairs: bool, drawn: bool = True) -> TextNetwork:
        """Return the network with random weights, or unless ``drawn`` with room for saved ones."""
        from transformers import AutoModel
        from transformers.initialization import no_init_weights

        config = model_config(self.config)
        if drawn:
            model = AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
        else:
            with no_init_weights():
                model = AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
        return self.around(encoder_of(model), outputs, pairs)

    def around(self, encoder: Any, outputs: int, pairs: bool) -> TextNetwork:
        """Return the network that holds this encoder."""
        pooler = Pooler(encoder.config.hidden_size, **self.pooler)
        compares = pairs and self.embeds_sentences
        has_types = pairs and not compares and self.config.get("type_vocab_size", 0) > 1
        return TextNetwork(encoder, pooler, outputs, Framing(**self.framing), compares, has_types)


def model_config(settings: dict[str, Any]) -> Any:
    """Return the config of an architecture that ``transformers`` itself has, for float32 and no cache."""
    from transformers import CONFIG_MAPPING

    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise InputError(
            f"backbone: transformers has no architecture {kind!r}, and a model's own code is never run. "
            "Upgrade transformers, or choose another backbone."
        )
    config = CONFIG_MAPPING[kind].from_dict(without_code(settings) | {"dtype": "float32"})
    config.use_cache = False
    config.return_dict = True
    return config


def without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Leave out the settings that make ``transformers`` fetch code, and its private ones, such as paths."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.startswith("_") or key.endswith(("_implementation", "torch_dtype")) or key in _NAMES_CODE)
    }


def encoder_of(model: Any) -> nn.Module:
    """Return the part of a model that embeds tokens: without a decoder after it, or BERT's pooler."""
    encoder: nn.Module = model.get_encoder() if model.config.is_encoder_decoder else model
    if hasattr(encoder, "pooler"):
        encoder.pooler = None  # type: ignore[assignment]
    return encoder
