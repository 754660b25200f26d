"""From texts to batches of token ids, by one ``tokenizers.Tokenizer`` that does all the preparation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

Text = str | Sequence[str]
"""One text, or a pair."""
Encoded = NDArray[np.int32]
"""(tokens, 2): each token's id and its type, which tells the texts of a pair apart."""
_CHARACTERS_A_TOKEN = 8
"""Twice as many as prose has."""


@dataclass(frozen=True)
class TextTokenizer:
    """A tokenizer that strips a text, adds any prefix and the special tokens, and stops at ``max_tokens``."""

    definition: str
    """The JSON for ``Tokenizer.from_str``."""
    max_tokens: int

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer = Tokenizer.from_str(self.definition)
        tokenizer.enable_truncation(self.max_tokens)
        # Truncation keeps what it cuts off, and for a pair every combination of the two texts' pieces.
        beyond = Regex(rf"(?m)\A(?:.{{1000}}){{{self._max_characters // 1000}}}\K.+")
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(beyond, ""), tokenizer.normalizer])
        return tokenizer

    @property
    def _max_characters(self) -> int:
        return 1000 * math.ceil(_CHARACTERS_A_TOKEN * self.max_tokens / 1000)

    def is_cut(self, text: Text, encoded: Encoded) -> bool:
        """Tell whether a text has reached the limit."""
        longest = len(text) if isinstance(text, str) else max(map(len, text))
        return len(encoded) >= self.max_tokens or longest > self._max_characters

    def to_str(self) -> str:
        """Return the JSON of a tokenizer that also has the limit."""
        return str(self._tokenizer.to_str())

    def encode(self, text: Text) -> Encoded:
        first, second, *_ = (text, None) if isinstance(text, str) else (*text, None)
        encoding = self._tokenizer.encode(first, second)
        return np.array([encoding.ids, encoding.type_ids], np.int32).T

    def pad(self, texts: Sequence[Encoded]) -> dict[str, Tensor]:
        """Return a batch under Hugging Face's names, each tensor as (texts, length) and padded at the end."""
        lengths = torch.tensor([len(text) for text in texts])
        padded = np.zeros((2, len(texts), int(lengths.max())), np.int64)
        padded[0] = (self._tokenizer.padding or {}).get("pad_id", 0)
        for row, text in enumerate(texts):
            padded[:, row, : len(text)] = text.T
        ids, types = map(torch.from_numpy, padded)
        mask = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
