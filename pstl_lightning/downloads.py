"""Fetch public data into the user's cache, whole or not at all."""

import logging
import math
import os
import urllib.error
from collections.abc import Callable
from pathlib import Path

import requests
import tenacity

from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.files import atomic_write, cache_root
from pstl_lightning.messages import tracked

log = logging.getLogger(__name__)

ATTEMPTS = 5
BACKOFF = tenacity.wait_exponential(multiplier=0.5)
"""The waits between attempts: half a second, and then twice as long each time."""
_CHUNK_BYTES = 2**20
_TIMEOUT_SECONDS = 60
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LATER = "Check the connection, or try again later. "
_BROKEN_OFF = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


class _UnexpectedFile(requests.RequestException):
    """A server that gives no length can be cut off unnoticed, so this is worth another attempt too."""


def cache_folder() -> Path:
    """Return where downloads and generated data are kept. Unlike the data root, it is writable."""
    return cache_root() / "fetched"


def site(variable: str, default: str) -> str:
    """Return a site's address, or that of the mirror which the environment ``variable`` names."""
    return (os.environ.get(variable) or default).rstrip("/")


def download(url: str, path: Path, remedy: str, is_right: Callable[[Path], bool]) -> Path:
    """Return ``path``, fetching it first if it is missing."""
    if not path.exists():
        fetch([url], path, remedy, is_right)
    return path


def fetch(mirrors: list[str], path: Path, remedy: str, is_right: Callable[[Path], bool]) -> None:
    """Write ``path`` from the first of these addresses that serves it whole and right.

    Each is tried again, after ever longer waits, for as long as its fault may pass.
    """
    faults = []
    with atomic_write(path) as partial:
        for url in mirrors:
            log.info("Downloading %s to %s.", url, path.parent)
            try:
                return retrying(path.name)(_attempt, url, partial, is_right)
            except requests.RequestException as error:
                faults.append(f"{url}: {_fault(error)}")
                advice = _LATER if _may_pass(error) and not isinstance(error, _UnexpectedFile) else ""
        raise InputError(f"Cannot download {'; nor '.join(faults)}. {advice}{remedy}")


def retrying(name: str) -> tenacity.Retrying:
    """Return a caller that repeats a download whose fault may pass: ``retrying("weights")(load, url)``."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=BACKOFF,
        before_sleep=lambda _: log.info("The download of %s failed. Trying again.", name),
        reraise=True,
    )


def _attempt(url: str, path: Path, is_right: Callable[[Path], bool]) -> None:
    as_stored = {"Accept-Encoding": "identity"}
    with requests.get(url, headers=as_stored, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        length = response.headers.get("Content-Length", "")
        chunks = math.ceil(int(length) / _CHUNK_BYTES) if length.isdecimal() else None
        with path.open("wb") as file:
            file.writelines(tracked(response.iter_content(_CHUNK_BYTES), "Downloading, in MiB", chunks))
    if not is_right(path):
        raise _UnexpectedFile("it is not the expected file")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code in _PASSING_STATUSES
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _PASSING_STATUSES
    is_cut = "invalid hash value" in str(error)  # All that torch.hub notices of a cut connection.
    return is_cut or isinstance(error, (*_BROKEN_OFF, ConnectionError, TimeoutError, _UnexpectedFile))


def _fault(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection was cut off"
    return cause_of(error)
