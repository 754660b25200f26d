"""Where data lies, how its bytes become text, and how every output file is written."""

import csv
import gzip
import hashlib
import io
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes
from platformdirs import user_cache_path

from pstl_lightning.errors import InputError

_ENCODINGS = ["utf_16", "utf_8", "cp1252"]
_SAMPLE_BYTES = 1 << 22
_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def cache_root() -> Path:
    """Return this package's folder in the user's cache."""
    return user_cache_path("pstl_lightning")


def data_root() -> Path:
    """Return the folder that holds ``images/``, ``health/`` and ``chips/``. It may be read-only."""
    return Path(os.environ.get("PSTL_DATA") or cache_root()).expanduser()


def find_data(path: str | Path, option: str) -> Path:
    """Return ``path`` if it exists, else the same path under the data root; ``option`` names it in errors."""
    given = Path(path).expanduser()
    for place in (given, data_root() / given):
        if place.exists():
            return place
    where = "" if given.is_absolute() else f", here or under {data_root()}"
    raise InputError(f"{option}: {path} does not exist{where}. Correct the path or set PSTL_DATA.")


@contextmanager
def open_text(path: Path, file: str | None = None) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or Windows-1252 text, gzipped or not. ``file`` names it in errors.

    Every line ends in a line feed. Example: ``with open_text(Path("survey.csv")) as text: text.read()``.
    """
    file = file or str(path)
    try:
        with path.open("rb") as raw:
            stream: io.BufferedIOBase = (
                gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            )
            sample = stream.read(_SAMPLE_BYTES)
            while sample[-1:] > b"\x7f" and (more := stream.read(2)):  # End on a whole character.
                sample += more
            # With no threshold, the library gives each encoding that fits the bytes, however they read.
            fits = from_bytes(sample, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
            if not fits:
                raise InputError(f"{file} is not a text file. Save it as UTF-8 text, gzipped or not.")
            stream.seek(0)
            encoding = min((fit.encoding for fit in fits), key=_ENCODINGS.index).replace("utf_8", "utf_8_sig")
            yield io.TextIOWrapper(stream, encoding)  # type: ignore[type-var]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file} begins as {encoding.removesuffix('_sig').replace('_', '-').upper()} text, but later has "
            f"the byte 0x{error.object[error.start]:02x}, which is not. Save it as UTF-8."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{file} is a truncated or damaged gzip file. Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Correct the path.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` once written, so a kill or a full disk harms nothing.

    The temporary name ends in ``.partial``: name the format to writers that guess it from the suffix.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder; "
            "earlier files are unharmed."
        ) from error


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_csv(path: Path, columns: Mapping[str, Iterable[object]]) -> None:
    """Write equally long columns as a CSV file in which no text can run as a spreadsheet formula."""
    with atomic_write(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, columns))
        writer.writerows(map(_as_text, row) for row in zip(*columns.values(), strict=True))


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return cell if _SIGNED_NUMBER.fullmatch(cell) else f"'{cell}"
    return cell
