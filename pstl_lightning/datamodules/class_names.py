"""Match the classes of two data sets by name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from pstl_lightning.errors import listed

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SYNONYMS = {
    "automobile": "car",
    "aeroplane": "airplane",
    "lorry": "truck",
    **{word: str(digit) for digit, word in enumerate(_DIGITS)},
    **{f"{digit} {word}": str(digit) for digit, word in enumerate(_DIGITS)},  # torchvision's "0 - zero"
}
_HOMONYMS = {"plane": "airplane"}
"""Words with other senses too. They are synonyms only if most of the other classes match."""


def match_classes(wanted: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return each wanted class's index in ``known``, or None. An exact name wins over another spelling.

    Example::

        match_classes(["Car", "monkey"], ["airplane", "automobile"])  # [1, None]
    """
    rows = _match(wanted, known, _SYNONYMS)
    if 2 * sum(row is not None for row in rows) >= max(len(wanted) - 1, 1):
        return _match(wanted, known, _SYNONYMS | _HOMONYMS)
    return rows


def merge_classes(known: Sequence[str], more: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return ``known`` followed by those of ``more`` that it lacks, and where each of ``more`` is in that."""
    rows = match_classes(more, known)
    new = [name for name, row in zip(more, rows, strict=True) if row is None]
    places = iter(range(len(known), len(known) + len(new)))
    return [*known, *new], [next(places) if row is None else row for row in rows]


def describe_matches(wanted: Sequence[str], known: Sequence[str], rows: Sequence[int | None]) -> str:
    """Say which classes ``rows`` matches, and which it does not."""
    pairs = [(name, known[row]) for name, row in zip(wanted, rows, strict=True) if row is not None]
    matched = [ours if ours == theirs else f"{ours} = {theirs}" for ours, theirs in pairs]
    unmatched = [name for name, row in zip(wanted, rows, strict=True) if row is None]
    # Other spellings come first, so that a long list does not hide them.
    return (
        f"matched {listed(sorted(matched, key=lambda it: ' = ' not in it))}; no match for {listed(unmatched)}"
    )


def _match(wanted: Sequence[str], known: Sequence[str], synonyms: Mapping[str, str]) -> list[int | None]:
    exact, taken = {name: index for index, name in enumerate(known)}, set(wanted)
    plain = [_plain(name, synonyms) for name in known]
    # A spelling that fits two classes, or one that has its exact match, says nothing: "a" is not "A".
    counts = Counter(plain)
    loose = {it: index for index, it in enumerate(plain) if counts[it] == 1 and known[index] not in taken}
    return [exact.get(name, loose.get(_plain(name, synonyms))) for name in wanted]


def _plain(name: str, synonyms: Mapping[str, str]) -> str:
    words = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold().strip())
    return str(int(words)) if words.isdecimal() else synonyms.get(words, words)
