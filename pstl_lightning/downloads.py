"""Fetch public data into the user's cache, whole or not at all."""

import http.client
import logging
import os
import urllib.request
from collections.abc import Callable
from pathlib import Path

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write, cache_root
from pstl_lightning.messages import tracked

log = logging.getLogger(__name__)

_CHUNK, _TIMEOUT = 2**20, 60


def cache_folder() -> Path:
    """Return where downloads and generated data are kept. Unlike the data root, it is writable."""
    return cache_root() / "fetched"


def site(variable: str, default: str) -> str:
    """Return a site's address, or that of the mirror which the environment ``variable`` names."""
    return (os.environ.get(variable) or default).rstrip("/")


def download(url: str, path: Path, remedy: str, is_right: Callable[[Path], bool]) -> Path:
    """Return ``path``, fetching it first if need be. A file that is cut off or not right is not kept."""
    if path.exists():
        return path
    log.info("Downloading %s to %s.", url, path.parent)
    with atomic_write(path) as partial:
        with partial.open("wb") as file:
            fault = _fetch(url, file.write)
        if fault or not is_right(partial):
            raise InputError(f"Cannot download {url}: {fault or 'it is not the expected file'}. {remedy}")
    return path


def _fetch(url: str, write: Callable[[bytes], object]) -> str | None:
    """Return what went wrong, if anything."""
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            chunks = response.length and -(-response.length // _CHUNK)
            for chunk in tracked(iter(lambda: response.read(_CHUNK), b""), "Downloading, in MiB", chunks):
                write(chunk)
            return "the connection was cut off" if response.length else None
    except (OSError, ValueError, http.client.HTTPException) as error:
        return str(error)
