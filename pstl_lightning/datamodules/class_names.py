"""Match the classes of two data sets by name."""

import re
import unicodedata
from collections.abc import Sequence

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ALIASES = {
    "automobile": "car",
    "aeroplane": "airplane",
    "plane": "airplane",
    "lorry": "truck",
    **{word: str(digit) for digit, word in enumerate(_DIGITS)},
    **{f"{digit} {word}": str(digit) for digit, word in enumerate(_DIGITS)},  # torchvision's "0 - zero"
}


def match_classes(wanted: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return each wanted class's index in ``known``, or None. An exact name wins over another spelling."""
    exact = {name: index for index, name in enumerate(known)}
    loose = {_plain(name): index for index, name in enumerate(known)}
    return [exact.get(name, loose.get(_plain(name))) for name in wanted]


def merge_classes(known: Sequence[str], more: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return ``known`` followed by those of ``more`` that it lacks, and where each of ``more`` is in that."""
    names = [*known, *(name for name, at in zip(more, match_classes(more, known), strict=True) if at is None)]
    return names, [at for at in match_classes(more, names) if at is not None]


def _plain(name: str) -> str:
    words = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", name).casefold().strip())
    return str(int(words)) if words.isdecimal() else _ALIASES.get(words, words)
