"""What the netlist readers share: a file's text, its lines and its numbers."""

import math
from collections.abc import Iterator
from pathlib import Path

from pstl_lightning.errors import InputError
from pstl_lightning.files import open_text


def read_text(path: Path) -> str:
    """Return the text of a file, gzipped or not, with every kind of line end as a line feed."""
    with open_text(path) as stream:
        text = stream.read()
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text, gzipped or not.")
    return text


def rows(path: Path, text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield ``"file, line n"`` and the words of each line that is not blank or a comment."""
    for line, content in enumerate(text.split("\n"), start=1):
        if words := content.partition("#")[0].split():
            yield f"{path}, line {line}", words


def number(word: str, where: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{where}: {word[:40]!r} is not a finite number. Write it like 12.5.")
    return value
