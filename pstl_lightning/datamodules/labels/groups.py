"""Which samples belong to one patient or object."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pstl_lightning.datamodules.labels.table import Column
from pstl_lightning.datamodules.tables.cells import MISSING, label, tidy
from pstl_lightning.datamodules.tables.names import bare, id_key, names_people, person_word
from pstl_lightning.linking import link


class Id(NamedTuple):
    """What one column, or a pattern, says about whose a sample is."""

    kind: str
    """What ``Patient ID`` in one table shares with ``patient`` in another."""
    column: str
    key: str
    """Empty if the cell is."""


def kind_of(name: str) -> str:
    return person_word(name) or bare(name)


def read_ids(columns: Sequence[Column], chosen: Column | None) -> list[list[Id]]:
    """Return each column's ids. In the ``chosen`` one, the samples of "unknown" stay together too."""
    found: dict[str, list[Id]] = {}
    for column in columns:
        kind = kind_of(column.name)
        kind = f"{kind} {len(found)}" if kind in found else kind
        known = (it for it in column.values if column is chosen or label(it) not in MISSING)
        ids = {cell: Id(kind, column.name, id_key(tidy(cell))) for cell in known}
        blank = Id(kind, column.name, "")
        found[kind] = [ids.get(cell, blank) for cell in column.cells]
    return list(found.values())


def holds_people(column: Column) -> bool:
    return person_word(column.name) is not None and names_people(column.name, column.cells)


def find_people(samples: Sequence[Sequence[Id]], labels: Sequence[str]) -> dict[str, str]:
    """Return the kinds of id, each with a column's name, in which several samples name one person."""
    found: dict[str, list[tuple[Id, str]]] = defaultdict(list)
    for ids, own in zip(samples, labels, strict=True):
        for each in ids:
            found[each.kind].append((each, own))
    people = {}
    for kind, pairs in found.items():
        column = pairs[0][0].column
        keys = [each.key for each, _ in pairs]
        repeats = len(set(keys) - {""}) < sum(map(bool, keys))
        # A plant's family follows from its species, and a face's class is its person.
        with_class = {(own, each.key) for each, own in pairs if each.key}
        follows_class = len(with_class) == len(dict(with_class))
        if repeats and not follows_class and names_people(column, keys):
            people[kind] = column
    return people


def name_groups(samples: Sequence[Sequence[Id]], kinds: Sequence[str]) -> list[str]:
    """Return a name for each sample, which those share that ids of these ``kinds`` link, however far.

    A group is called by its least id of the first kind, so that another data set may know it. A sample
    without any id gets "".
    """
    rank = {kind: at for at, kind in enumerate(kinds)}
    own = [[(rank[it.kind], it.key) for it in ids if it.key and it.kind in rank] for ids in samples]
    first: dict[tuple[int, str], int] = {}
    pairs = [(sample, first.setdefault(each, sample)) for sample, ids in enumerate(own) for each in ids]
    groups = link(len(samples), [], pairs).tolist()
    names: dict[int, str] = {}
    for at, key in sorted(first):
        names.setdefault(groups[first[at, key]], f"{kinds[at]}: {key}" if at else key)
    return [names.get(group, "") for group in groups]
