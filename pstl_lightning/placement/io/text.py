"""What the netlist readers share: a file's text, its lines and its numbers."""

import codecs
import gzip
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

from pstl_lightning.errors import InputError


def read_text(path: Path) -> str:
    """Return the text of a file, gzipped or not, with every kind of line end as a line feed."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file. Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct the path.") from error
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text, gzipped or not.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
