"""From tables to the training and the test texts, with their labels and groups."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from pstl_lightning.datamodules.labels import Labelling, LabelOptions, LabelTable, Row, read_rows
from pstl_lightning.datamodules.labels.encoding import encode_labels, require_fitting
from pstl_lightning.datamodules.labels.groups import find_people, kind_of, name_groups
from pstl_lightning.datamodules.labels.roles import tested_role
from pstl_lightning.datamodules.supervised.sets import SampleSet
from pstl_lightning.datamodules.texts.dataset import Texts
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

_LABEL = "label"


@dataclass(frozen=True)
class TextTable:
    """A table, and the names of its one or two columns of texts."""

    table: LabelTable
    text_columns: Sequence[str]

    def texts(self, rows: Sequence[int] | None = None) -> Texts:
        columns = [self.table.named(name, "text_column").cells for name in self.text_columns]
        rows = range(len(columns[0])) if rows is None else rows
        return Texts(self.table.file, [tuple(_whole(cells[row]) for cells in columns) for row in rows], rows)

    def labelling(self, options: LabelOptions, like: Labelling | None = None) -> Labelling:
        first, *others = (self.table.named(name, "text_column") for name in self.text_columns)
        if options.group:
            self.table.named(options.group, "group")
        if options.label_column is None and self.table.find(_LABEL):
            options = replace(options, label_column=_LABEL)
        table = replace(self.table, columns=[it for it in self.table.columns if it not in others])
        return read_rows(table, first, options, like)


@dataclass(frozen=True)
class _Part:
    """Some labelled rows of a table, by their places."""

    table: TextTable
    rows: dict[int, Row]


def labelled_sets(train: TextTable, test: TextTable | None, options: LabelOptions) -> list[SampleSet[Texts]]:
    """Return the training texts, and then any that are to be tested on."""
    first = train.labelling(options)
    labelled = _labelled(first)
    require_fitting(labelled.values(), first, options)
    if unlabelled := len(first.rows) - len(labelled):
        log.info(f"{train.table.file}: {unlabelled:,} text(s) have no label, and are left for predict.")
    tested = "test" if test else tested_role({row.role or "train" for row in labelled.values()})
    held_out = {place: row for place, row in labelled.items() if tested and row.role == tested}
    parts = [_Part(train, {place: row for place, row in labelled.items() if place not in held_out})]
    if test is not None:
        parts.append(_Part(test, _labelled(test.labelling(options, like=first))))
    elif held_out:
        parts.append(_Part(train, held_out))
    if not parts[0].rows:
        raise InputError(f"{train.table.file} marks every row for the test. Give rows to train on.")
    if not parts[-1].rows:
        raise InputError(
            f"test: {parts[-1].table.table.file} has no labels. Add them, or give it as predict."
        )

    rows = [row for part in parts for row in part.rows.values()]
    groups = iter(_name_groups(parts, options.group or None))
    return [
        SampleSet(
            part.table.table.file,
            part.table.texts(list(part.rows)),
            *encode_labels(list(part.rows.values()), first, among=rows),
            tuple(islice(groups, len(part.rows))),
        )
        for part in parts
    ]


def _labelled(labelling: Labelling) -> dict[int, Row]:
    return {place: row for place, row in enumerate(labelling.rows) if row.label}


def _name_groups(parts: Sequence[_Part], group: str | None) -> list[str]:
    """Return each row's group, or nothing if no column groups them. Columns such as ``patient`` do too."""
    rows = [(part.table.table.file, place, row) for part in parts for place, row in part.rows.items()]
    ids = [row.ids for _, _, row in rows]
    causes = find_people(ids, [row.class_name for _, _, row in rows])
    if group:
        causes = {kind_of(group): group} | causes
        for file, place, row in rows:
            if not any(each.kind == kind_of(group) and each.key for each in row.ids):
                raise InputError(f"group: {file} has no {group} in row {place}, counted from 0. Fill it in.")
    if not causes:
        return []
    for part in parts:
        if not any(each.key and each.kind in causes for row in part.rows.values() for each in row.ids):
            raise InputError(
                f"{part.table.table.file} does not give the {listed(causes.values())} of its texts, so one "
                "may be both trained and tested on. Add it, or set group to false."
            )
    names = name_groups(ids, list(causes))
    names = [name or f"{file}: {place}" for name, (file, place, _) in zip(names, rows, strict=True)]
    log.info(
        f"{rows[0][0]}: keeping {len(set(names)):,} groups whole, by {listed(causes.values(), quoted=True)}."
    )
    return names


def _whole(text: str) -> str:
    """JSON can hold half of a character, as where a post was cut off inside an emoji."""
    return text if text.isascii() else text.encode(errors="replace").decode()
