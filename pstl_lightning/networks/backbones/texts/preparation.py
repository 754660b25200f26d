"""Make a model's tokenizer do all the preparation, so that serving needs nothing else."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, processors


def complete_tokenizer(loaded: Any, prefix: str, lower_case: bool, embeds_sentences: bool) -> Tokenizer:
    """Return the tokenizer inside one of ``transformers``, with the prefix, padding and a form for pairs."""
    tokenizer: Tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    steps = [normalizers.Replace(Regex(r"\r\n?"), "\n"), normalizers.Strip()]
    steps += [normalizers.Prepend(prefix)] if prefix else []
    steps += [normalizers.Lowercase()] if lower_case else []
    steps += [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.no_truncation()
    tokenizer.no_padding()

    probe = tokenizer.encode("a")
    is_special = [bool(flag) for flag in probe.special_tokens_mask]
    before = probe.ids[: _run(is_special)]
    after = probe.ids[len(probe.ids) - _run(is_special[::-1]) :]
    filler = next((it for it in (loaded.eos_token_id, loaded.pad_token_id) if it is not None), 0)
    if not after and not (before and embeds_sentences):
        # A decoder adds no token of its own. An empty text needs one, and so does the gap in a pair.
        _frame(tokenizer, before, [filler])
    elif embeds_sentences:
        _frame(tokenizer, before, after)
    padding = filler if loaded.pad_token_id is None else loaded.pad_token_id
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding) or "")
    return tokenizer


def shared_ends(tokenizer: Tokenizer) -> tuple[int, int]:
    """Return how many tokens every text begins with, and how many it ends with."""
    one, other = (tokenizer.encode(text) for text in ("a", "b"))
    leading = _run([own == theirs for own, theirs in zip(one.ids, other.ids, strict=False)])
    trailing = _run(one.special_tokens_mask[::-1])
    return min(leading, len(one.ids) - trailing - 1), trailing


def _run(flags: Sequence[object]) -> int:
    return len(list(takewhile(bool, flags)))


def _frame(tokenizer: Tokenizer, before: list[int], after: list[int]) -> None:
    """Put these tokens around each text, and around each text of a pair alike."""
    ends = {"before": before, "after": after}

    def framed(text: str, kind: int) -> list[str]:
        return [f"{part}:{kind}" for part in ("before", text, "after") if ends.get(part, True)]

    tokenizer.post_processor = processors.TemplateProcessing(
        single=framed("$A", 0),
        pair=framed("$A", 0) + framed("$B", 1),
        special_tokens=[
            {"id": name, "ids": ids, "tokens": list(map(tokenizer.id_to_token, ids))}
            for name, ids in ends.items()
            if ids
        ],
    )
