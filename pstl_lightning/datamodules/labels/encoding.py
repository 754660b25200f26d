"""From labelled rows to the array of labels that a set of samples holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.labels.classes import (
    class_key,
    require_classes,
    says_unlabelled,
    tidy_label,
    usual_spellings,
)
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.rows import Labelling, Row
from pstl_lightning.errors import InputError


def require_fitting(rows: Iterable[Row], first: Labelling, options: LabelOptions) -> None:
    """Refuse labelled rows that do not set the task which they were read for."""
    rows = list(rows)
    if not any(row.named for row in rows):
        raise InputError(f"{first.origin} labels no sample. Fill it in, or give another label_column.")
    if not (options.as_classes or options.numbers or options.label_separator or first.labels.one_hot):
        require_classes((row.label for row in rows), first.origin)


def encode_labels(
    rows: Sequence[Row], first: Labelling, among: Iterable[Row] | None = None
) -> tuple[NDArray[Any], tuple[str, ...]]:
    """Return the ``labels`` and ``classes`` of a ``SampleSet`` of these labelled rows.

    Args:
        rows: From any of the tables.
        first: The table that the others were read like.
        among: The rows of all sets, so that each spells a label as most of those do. Default: ``rows``.
    """
    if first.holds_numbers:
        names = tuple(first.target_names)
        known = (row.named for row in rows)
        return np.array([[own.get(name, np.nan) for name in names] for own in known]), names
    spellings = usual_spellings(name for row in (rows if among is None else among) for name in row.named)
    own = [[spellings[name] for name in row.named] for row in rows]
    classes = sorted({name for names_in_row in own for name in names_in_row})
    if all(row.values is None for row in rows):
        places = {name: place for place, name in enumerate(classes)}
        return np.array([places[name] for [name] in own], np.int64), tuple(classes)

    headings = [tidy_label(column.name) for column in first.labels.columns if first.labels.one_hot]
    by_key = {class_key(name): name for name in (*headings, *classes) if not says_unlabelled(name)}
    places = {key: place for place, key in enumerate(by_key)}
    labels = np.zeros((len(rows), len(places)), bool)
    for marks, names_in_row in zip(labels, own, strict=True):
        marks[[places[key] for key in map(class_key, names_in_row) if key in places]] = True
    return labels, tuple(by_key.values())
