"""Each image file's patient or object, from a table's columns or from a pattern in its name."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from pstl_lightning.datamodules.images.listing import Listing
from pstl_lightning.datamodules.labels import LabelTable, Row
from pstl_lightning.datamodules.labels.groups import Id, find_people, kind_of, name_groups
from pstl_lightning.datamodules.tables.names import id_key
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

_PATTERN = "(pattern)"
_EXAMPLE = "a regular expression such as '^([^_]+)_'"


def group_files(
    listings: Sequence[Listing],
    rows: Mapping[Path, Row],
    tables: Sequence[LabelTable],
    group: str | None,
    root: Path,
) -> list[tuple[str, ...]]:
    """Return the name of each image's group in each listing, or no names if nothing groups them.

    ``group`` is a column if any table has it, and else a pattern. Columns such as ``patient`` group as well.
    """
    paths = [path for listing in listings for path in listing.paths]
    ids = [rows[path].ids if path in rows else () for path in paths]
    people = find_people(ids, [name for listing in listings for name in _class_of_each(listing)])
    column = next((found for table in tables if group and (found := table.find(group))), None)
    if column is not None:
        causes = {kind_of(column.name): column.name} | people
        _require_filled(paths, ids, column.name)
    elif group:
        causes = {_PATTERN: group} | people
        ids = [
            (Id(_PATTERN, group, _group_in(path, root, group)), *own)
            for path, own in zip(paths, ids, strict=True)
        ]
    else:
        causes = people
        _require_on_both_sides(listings, rows, people)
    if not causes:
        return [() for _ in listings]
    names = [name or str(path) for name, path in zip(name_groups(ids, list(causes)), paths, strict=True)]
    log.info(f"{root}: keeping {len(set(names)):,} groups whole, by {listed(causes.values(), quoted=True)}.")
    remaining = iter(names)
    return [tuple(islice(remaining, len(listing.paths))) for listing in listings]


def _class_of_each(listing: Listing) -> list[str]:
    """Images with several labels, or with numbers, have none."""
    return [listing.classes[label] if label.ndim == 0 else "" for label in listing.labels]


def _require_filled(paths: Sequence[Path], ids: Sequence[Sequence[Id]], column: str) -> None:
    kind = kind_of(column)
    for path, own in zip(paths, ids, strict=True):
        if not any(each.kind == kind and each.key for each in own):
            raise InputError(
                f"group: no table gives the {column} of {path}. Fill it in or, if the files' names tell it, "
                f"give {_EXAMPLE}."
            )


def _require_on_both_sides(
    listings: Sequence[Listing], rows: Mapping[Path, Row], people: Mapping[str, str]
) -> None:
    """Where one set of images does not name its patients, they may be those of the other."""
    for listing in listings if people else ():
        known = {each.kind for path in listing.paths if path in rows for each in rows[path].ids if each.key}
        if not known & people.keys():
            raise InputError(
                f"No table gives the {listed(people.values())} of images such as {listing.paths[0]}, so one "
                f"may be both trained and tested on. Add it, or give as group {_EXAMPLE} for the files' "
                "names. To do without groups, set group to false."
            )


def _group_in(path: Path, root: Path, pattern: str) -> str:
    """Return what the pattern's brackets, or all of it, match in the file's name, or else in its path."""
    inside = path.relative_to(root) if path.is_relative_to(root) else path
    try:
        found = re.search(pattern, path.name) or re.search(pattern, inside.as_posix())
    except re.error as error:
        raise InputError(f"group: {pattern!r} is no column, and no regular expression ({error}).") from error
    # A plain word is a column's name. As a pattern, it would find itself in every file.
    if found is None or not found[0] or found[0] == pattern:
        raise InputError(
            f"group: {pattern!r} is no column of a table of labels, and no pattern that finds a group in "
            f"{path}. Give a column's name, or {_EXAMPLE}."
        )
    return id_key("/".join(filter(None, found.groups())) or found[0])
