"""Read a text backbone from the Hugging Face hub or from a folder. None of its own code is run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pstl_lightning.errors import InputError, cause_of, enough_memory, listed
from pstl_lightning.networks.backbones.texts.backbone import (
    TextBackbone,
    encoder_of,
    model_config,
    without_code,
)
from pstl_lightning.networks.backbones.texts.network import TextNetwork
from pstl_lightning.networks.backbones.texts.preparation import complete_tokenizer, shared_ends
from pstl_lightning.networks.backbones.texts.sentence_model import FILES, SentenceModel

_LONGEST_WINDOW = 512
"""Attention costs the square of a window's length."""
_E5 = re.compile(r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PREFIX = "query: "
"""The E5 models ask for it on their model cards, and not in their files."""


@dataclass(frozen=True)
class Published:
    """A model's files, and the backbone that they describe."""

    name: str
    prefix: str
    backbone: TextBackbone
    sentences: SentenceModel

    def network(self, outputs: int, pairs: bool) -> TextNetwork:
        """Return the network with the published weights, and a random head."""
        from transformers import AutoModel

        with _reading(self.name):
            model, loading = AutoModel.from_pretrained(
                self.name,
                config=model_config(self.backbone.config),
                subfolder=self.sentences.subfolder,
                trust_remote_code=False,
                use_kernels=False,
                output_loading_info=True,
            )
            network = self.backbone.around(encoder_of(model), outputs, pairs)
            network.pooler.dense.load_state_dict(self.sentences.dense_weights())
        used = set(map(id, network.parameters()))
        names = {name for name, tensor in model.named_parameters() if id(tensor) in used}
        if missing := sorted(names.intersection(loading["missing_keys"])):
            raise InputError(
                f"backbone: {self.name} has no weights for {listed(missing, 2)}. Choose another."
            )
        return network


def read_published(name: str, prefix: str | None = None) -> Published:
    """Read all but the weights of a hub's model or a folder's. ``prefix`` replaces the model's own."""
    folder = Path(name).expanduser()
    return _read(str(folder), folder, prefix) if folder.is_dir() else _read_from_hub(name, prefix)


@cache
def _read_from_hub(name: str, prefix: str | None) -> Published:
    from huggingface_hub import snapshot_download

    with _reading(name):
        folder = Path(snapshot_download(name, allow_patterns=["config.json", *FILES]))
    return _read(name, folder, prefix)


def _read(name: str, folder: Path, prefix: str | None) -> Published:
    from transformers import AutoTokenizer, PreTrainedConfig

    with _reading(name):
        sentences = SentenceModel.read(folder, name)
        settings, _ = PreTrainedConfig.get_config_dict(name, subfolder=sentences.subfolder)
        if not settings:
            raise InputError(f"backbone: {name} has no config.json. Give what save_pretrained wrote.")
        config = model_config(settings)
        loaded = AutoTokenizer.from_pretrained(
            name, config=config, subfolder=sentences.subfolder, trust_remote_code=False
        )
        # Without its files, a tokenizer is built that knows only the special tokens.
        if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_ids) + 1:
            raise InputError(f"backbone: {name} has no tokenizer.json. Save its tokenizer beside it.")
        if prefix is None:
            prefix = sentences.prefix or (_E5_PREFIX if _E5.search(Path(name).name) else "")
        tokenizer = complete_tokenizer(loaded, prefix, sentences.lower_case, sentences.is_one)
        leading, trailing = shared_ends(tokenizer)
        window = _window(config, sentences.window or loaded.model_max_length)
        if 2 * (leading + trailing) > window:
            raise InputError(f"prefix: it takes over half of the {window} tokens of a window. Shorten it.")
        pooler = {
            "modes": sentences.modes,
            "skipped": leading if prefix and not sentences.pools_prefix else 0,
            "dense": sentences.dense_layers(),
            "normalize": sentences.normalize,
        }
    framing = {"window": window, "leading": leading, "trailing": trailing}
    backbone = TextBackbone(without_code(settings), tokenizer.to_str(), framing, pooler, sentences.is_one)
    return Published(name, prefix, backbone, sentences)


def _window(config: Any, declared: int) -> int:
    positions = getattr(config, "max_position_embeddings", 0)
    if positions > 0 and declared > positions:
        declared = positions - 2  # RoBERTa and its kin begin at the third.
    return int(min(declared, _LONGEST_WINDOW))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Silence the report on the layers that are left out, and the progress bars. Make errors ours."""
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with enough_memory(name):
            yield
    except InputError:
        raise
    except Exception as error:  # The hub's client and each architecture have errors of their own.
        raise InputError(
            f"backbone: cannot load {name} ({cause_of(error)}). Give the name of a text model on the "
            "Hugging Face hub, or a folder that holds one."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
