"""Texts as they were read, and one part of a split of them as tokens."""

import hashlib
import logging
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.dataset import SplitDataset
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.errors import listed
from pstl_lightning.networks.backbones.texts.tokens import Encoded, TextTokenizer

log = logging.getLogger(__name__)


class Texts:
    """A text for each sample, or a pair, from these ``rows`` of the table ``origin``. They count from 0."""

    def __init__(self, origin: str, texts: Sequence[tuple[str, ...]], rows: Sequence[int]) -> None:
        self.origin = origin
        self.texts = texts
        self.rows = rows
        self._tokenizer: TextTokenizer | None = None
        self._encoded: dict[int, Encoded] = {}

    @cached_property
    def digests(self) -> Indices:
        return np.array([digest(text) for text in self.texts], np.int64)

    def __len__(self) -> int:
        return len(self.texts)

    def name(self, index: int) -> str:
        return str(self.rows[index])

    def encode(self, indices: Sequence[int], tokenizer: TextTokenizer) -> list[Encoded]:
        """Return the tokens of these texts. Say, once, which of them reach the limit."""
        if tokenizer != self._tokenizer:
            self._tokenizer = tokenizer
            self._encoded = {}
        new = {index: tokenizer.encode(self.texts[index]) for index in indices if index not in self._encoded}
        self._encoded |= new
        if cut := sorted(index for index in new if tokenizer.is_cut(self.texts[index], new[index])):
            log.warning(
                f"{self.origin}: only the first {tokenizer.max_tokens:,} tokens are read of {len(cut):,} "
                f"long text(s), in row {listed(map(self.name, cut), 5)}. To read more, raise max_tokens."
            )
        return [self._encoded[index] for index in indices]


def digest(texts: Sequence[str]) -> int:
    """Hash a text, whatever its letter case, spacing and Unicode form, or a pair in either order."""
    folded = sorted("".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)
    return int.from_bytes(hashlib.sha256("\n".join(folded).encode()).digest()[:8], signed=True)


class TextDataset(SplitDataset[Texts]):
    """Batches hold ``input_ids``, ``attention_mask`` and ``token_type_ids``. With no tokenizer, texts."""

    batch_length = 2048

    def __init__(self, samples: SampleSet[Texts], indices: Indices, tokenizer: TextTokenizer | None) -> None:
        super().__init__(samples, indices)
        self.tokenizer = tokenizer
        texts = samples.inputs
        self._items: Sequence[Any]
        if tokenizer is None:
            self._items = [it[0] if len(it) == 1 else it for it in map(texts.texts.__getitem__, indices)]
        else:
            self._items = texts.encode(indices.tolist(), tokenizer)

    def inputs(self, positions: Sequence[int]) -> Sequence[Any]:
        return [self._items[position] for position in positions]

    def join(self, inputs: Sequence[Any]) -> Any:
        return list(inputs) if self.tokenizer is None else self.tokenizer.pad(inputs)

    def lengths(self) -> Indices | None:
        return None if self.tokenizer is None else np.array([len(item) for item in self._items], np.int64)
