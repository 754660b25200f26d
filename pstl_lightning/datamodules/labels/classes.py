"""From cells to the names of classes, and the signs that cells are no classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from pstl_lightning.datamodules.labels.table import Column, LabelTable, names_of
from pstl_lightning.datamodules.tables.cells import is_number, number, tidy
from pstl_lightning.datamodules.tables.names import bare, without_point
from pstl_lightning.errors import InputError, listed

_GAPS = frozenset({"?", "na", "n/a", "#n/a", "nan", "null", "<na>"})
_UNLABELLED = frozenset({"nolabel", "unlabeled", "unlabelled"})
_SEPARATORS = (r"\s*[|;]\s*", r"\s*[|;,]\s*", r"\s*[/+&]\s*", r"\s+")
_LIST = re.compile(r"\[.*,.*\]|\[?\{.*\}\]?|\(['\"].*,.+\)|\[(['\"]).*\1 \1.*\]|\[\d+( \d+)+\]")
_FEW_CLASSES = 10
_AS_CLASSES = "If each is a class after all, set as_classes to true."


def says_unlabelled(name: str) -> bool:
    """Tell the names under which CVAT and Roboflow file what has no class."""
    return bare(name) in _UNLABELLED


def class_key(label: str) -> str:
    """Return what all spellings of a class share. ``Cat`` is ``cat.``, but ``A`` is not ``a``."""
    if len(label) < 2:
        return label
    word = without_point(tidy(label)).rstrip(".") or label
    return word.casefold() if len(word) > 1 else word


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Return, for each spelling, the commonest one of its class."""
    counts = Counter(labels)
    usual = {class_key(label): label for label, _ in reversed(counts.most_common())}
    return {label: usual[class_key(label)] for label in counts}


def tidy_label(cell: str) -> str:
    """pandas writes the class 1 as ``1.0`` in a column with blanks."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", " ".join(unicodedata.normalize("NFC", cell).split()))


def read_classes(table: LabelTable, column: Column, missing: Sequence[str] | None) -> list[str]:
    """Return each row's class, or "" if it has none. ``missing`` replaces the usual words for none."""
    labels = {cell: tidy_label(cell) for cell in column.values}
    if missing is None:
        gaps = {it for it in labels.values() if it.casefold() in _GAPS or says_unlabelled(it)}
        _require_clear_gaps(table, column, gaps, set(labels.values()) - gaps)
    else:
        declared = {tidy_label(word).casefold() for word in missing}
        gaps = {it for it in labels.values() if it.casefold() in declared}
    classes = {cell: label for cell, label in labels.items() if label not in gaps}
    return [classes.get(cell, "") for cell in column.cells]


def _require_clear_gaps(table: LabelTable, column: Column, gaps: set[str], classes: set[str]) -> None:
    """Among words, NA is R's missing value as often as it is North America, or sodium."""
    unclear = sorted(gap for gap in gaps if gap.casefold() == "na")
    if unclear and not all(map(is_number, classes)):
        raise InputError(
            f"{table.file}: {unclear[0]!r} in the column {column.name!r} may be a class, or mean no label. "
            f"For a class set missing_labels to [], and otherwise to [{listed(sorted(gaps), quoted=True)}]."
        )


def is_one_hot(columns: Sequence[Column]) -> bool:
    """Tell whether several columns have exactly one 1 in each row that is not blank."""
    return len(columns) > 1 and all(it.flags for it in columns) and _first_odd_row(columns) is None


def marks_one_each(columns: Sequence[Column]) -> bool:
    """The same, for columns that are known to be of 0 and 1, of which some may be blank."""
    return _first_odd_row(columns) is None


def require_flags(table: LabelTable, columns: Sequence[Column], samples: Column) -> None:
    if other := next((column for column in columns if column.odd_flags), None):
        row = other.odd_flags[0]
        raise InputError(
            f"{table.file}: the column {other.name!r} has {other.cells[row][:40]!r} for "
            f"{samples.cells[row][:80]!r}. Write 0 or 1 there, or give one column of classes as label_column."
        )


def from_one_hot(table: LabelTable, columns: Sequence[Column], samples: Column) -> list[str]:
    """Return the name of the column that marks each row, or "" for a row of blanks."""
    require_flags(table, columns, samples)
    if (odd := _first_odd_row(columns)) is not None:
        marked = [column for column in columns if column.flags and column.flags[odd]]
        raise InputError(
            f"{table.file}: of the columns {names_of(columns)}, {samples.cells[odd][:80]!r} is marked in "
            f"{names_of(marked)}, so they are no classes. To learn several labels a sample, give their "
            "columns as label_column, in a list."
        )
    labels = [""] * len(samples.cells)
    for column in columns:
        name = "" if says_unlabelled(column.name) else tidy_label(column.name)
        for row, flag in enumerate(column.flags or ()):
            if flag:
                labels[row] = name
    return labels


def _first_odd_row(columns: Sequence[Column]) -> int | None:
    marks = map(sum, zip(*(column.flags for column in columns if column.flags), strict=True))
    odd = (row for row, count in enumerate(marks) if count != 1)
    return next((row for row in odd if any(column.cells[row] for column in columns)), None)


def require_classes(labels: Iterable[str], origin: str) -> None:
    """Refuse cells that hold several labels, or measure something. ``origin`` names their column."""
    counts = Counter(map(class_key, labels))
    if several := _with_several_labels(counts):
        raise InputError(
            f"{origin} has several labels in a cell, such as {several[0][:80]!r}. To learn them, set "
            f"label_separator to {several[1]!r}. {_AS_CLASSES}"
        )
    if sign := _sign_of_measurements(counts):
        raise InputError(
            f"{origin} holds measurements, not classes: {sign}. To predict them, give ImageRegressor or "
            f"TextRegressor as the model. {_AS_CLASSES}"
        )
    if len(counts) == counts.total() > _FEW_CLASSES:
        raise InputError(
            f"{origin} has another label in every row, such as {listed(counts, 2, quoted=True)}. Give the "
            f"column of classes as label_column. {_AS_CLASSES}"
        )


def _with_several_labels(labels: Collection[str]) -> tuple[str, str] | None:
    """Return a label that is a list or whose parts are labels too, and its separator.

    Beside ``|`` or ``;``, one such part will do.
    """
    known = {label.casefold() for label in labels}
    for label in labels:
        if _LIST.fullmatch(label):
            return label, ","
        for separator in _SEPARATORS:
            parts = set(re.split(separator, label)) - {""}
            if len(parts) > 1 and (parts <= known or (separator is _SEPARATORS[0] and parts & known)):
                return label, re.findall(separator, label)[0].strip() or " "
    return None


def _sign_of_measurements(counts: Counter[str]) -> str | None:
    values = {
        it: number(it.replace(",", ".").replace(" %", "%"))
        for it in counts
        if is_number(it.replace(" %", "%"))
    }
    if len(values) <= len(counts) / 2:
        return None
    if fraction := next((label for label, value in values.items() if value % 1 > 0), None):
        return f"{fraction!r} is a fraction"
    rows = sum(counts[label] for label in values)
    # Numbered classes leave no gaps. Measurements do, and thin out to values that occur once.
    numbered = min(values.values()) in (0, 1) and max(values.values()) <= len(values)
    thin = not numbered and min(counts[label] for label in values) == 1
    if len(values) > _FEW_CLASSES and rows < len(values) * (10 if thin else 2):
        return f"{rows:,} rows have {len(values):,} different numbers"
    return None
