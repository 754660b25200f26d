"""The clustered designs of Circuit Training and TILOS. ``published.csv`` has each file's place and git id."""

import csv
import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path

from pstl_lightning.downloads import cache_folder, download, site


@cache
def published() -> dict[str, dict[str, dict[str, str]]]:
    """Return the rows for each design's ``netlist`` and ``plc``."""
    designs: dict[str, dict[str, dict[str, str]]] = {}
    for row in csv.DictReader((files(__package__) / "published.csv").read_text("utf-8").splitlines()):
        designs.setdefault(row["design"], {})[row["part"]] = row
    return designs


def fetch_design(name: str) -> Path:
    """Return the folder of a published design, which is downloaded on first use."""
    folder, host = cache_folder() / name, site("PSTL_GITHUB_MIRROR", "https://raw.githubusercontent.com")
    remedy = f"Try again, or save the netlist and its initial.plc in chips/{name}."
    for row in published()[name].values():
        url = f"{host}/{row['repository']}/{row['commit']}/{row['path']}"
        download(url, folder / Path(row["path"]).name, remedy, lambda it, row=row: _blob(it) == row["blob"])  # type: ignore[misc]
    return folder


def is_rebuilt(name: str, folder: Path) -> bool:
    """Tell whether ``folder`` has another design under a published name, by its ``.plc``: zips vary."""
    plc = folder / "initial.plc"
    return name in published() and not (plc.exists() and _blob(plc) == published()[name]["plc"]["blob"])


def _blob(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()
