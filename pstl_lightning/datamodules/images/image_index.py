"""Find the image that a cell of a table names."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from pstl_lightning.datamodules.images.listing import images_under
from pstl_lightning.datamodules.labels.roles import plain_role, role_of
from pstl_lightning.datamodules.tables.cells import tidy

_WHOLE = re.compile(r"(-?\d{1,18})(?:[.,]0+)?", re.ASCII)
_UPLOADED = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")
"""Label Studio puts eight random digits before the name of a file that was uploaded to it."""


class ImageIndex:
    """The images under ``root``, by any tail of their paths, in any case, with or without the suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.paths = images_under(root)
        self._by_tail: dict[str, list[Path]] = defaultdict(list)
        self._folder_names: set[str] = set()
        names = set()
        for path in self.paths:
            *folders, name = self._parts(path)
            self._folder_names.update(folders)
            names.add(name)
            stem = name.rpartition(".")[0]
            for spelling in {name, stem, _whole(stem)}:
                for at in range(len(folders) + 1):
                    self._by_tail["/".join([*folders[at:], spelling])].append(path)
        self._has_namesakes = len(names) < len(self.paths)

    def named_by(self, cell: str) -> list[Path]:
        """Return the images that ``cell`` may name, as a path on any machine or as an address."""
        # Label Studio serves local files as /data/local-files/?d=birds/wren%201.jpg.
        local = cell.partition("?d=")[2]
        found = [] if local else self._by_path(cell)
        if len(found) == 1 or not (local or "/" in cell or "%" in cell):
            return found
        address = unquote(local or cell.partition("?")[0])
        found = self._by_path(address) or found
        if not found and (uploaded := _UPLOADED.search(address)):
            return self._by_upload.get(_as_uploaded(uploaded[1]), [])
        return found

    def find(self, cell: str, folder: Path, role: str) -> list[Path]:
        """Return the images that a table in ``folder`` may mean by ``cell``.

        Of namesakes, the one beside the table wins, and else those in the folder of the split ``role``.
        """
        found = self.named_by(cell)
        if len(found) < 2:
            return found
        if folder != self.root and folder.is_relative_to(self.root):
            beside = self._by_tail.get("/".join([*self._parts(folder), *_split(_whole(cell))]), [])
            found = beside or [path for path in found if path.is_relative_to(folder)] or found
        found = [path for path in found if (self.role(path) or "train") == role] or found
        return [path for path in found if path == folder / cell] or found

    def role(self, path: Path) -> str | None:
        """Return the role of the split folder that ``path`` lies in."""
        folders = path.parts[len(self.root.parts) : -1]
        return (role_of(folders[0]) or self._inner_roles.get(folders)) if folders else None

    @cached_property
    def _inner_roles(self) -> dict[tuple[str, ...], str]:
        """Further down, as in ``images/test``, a split has a plain name and lies beside another."""
        folders = {path.parts[len(self.root.parts) : -1] for path in self.paths}
        splits = {}
        roles_in = defaultdict(set)
        for parts in folders:
            for at, name in enumerate(parts):
                if role := plain_role(name):
                    splits[parts] = parts[:at], role
                    roles_in[parts[:at]].add(role)
                    break
        return {parts: role for parts, (parent, role) in splits.items() if len(roles_in[parent]) > 1}

    @cached_property
    def _by_upload(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in self.paths:
            found[_as_uploaded(path.name)].append(path)
        return found

    def _by_path(self, cell: str) -> list[Path]:
        parts = _split(_whole(cell))
        for at in range(len(parts)):
            if found := self._by_tail.get("/".join(parts[at:])):
                # Where names repeat, b/1.png is not the a/1.png that is missing.
                elsewhere = at and self._has_namesakes and parts[at - 1] in self._folder_names
                return [] if elsewhere and parts[at - 1] not in self._parts(found[0]) else found
        return []

    def _parts(self, path: Path) -> list[str]:
        return _split("/".join(path.parts[len(self.root.parts) :]))


def is_whole(cell: str) -> bool:
    return bool(_WHOLE.fullmatch(cell))


def _split(path: str) -> list[str]:
    return re.split(r"[/\\]+", tidy(path).casefold())


def _whole(text: str) -> str:
    """Spreadsheets and pandas write ``007`` as ``7`` or ``7.0``."""
    number = _WHOLE.fullmatch(text)
    return str(int(number[1])) if number else text


def _as_uploaded(name: str) -> str:
    """An upload's spaces become underscores, and it loses its other punctuation."""
    return re.sub(r"[^-\w.]", "", tidy(name).casefold().replace(" ", "_"))
