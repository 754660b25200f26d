"""Find what would flatter a score: an outcome among the inputs, and subjects that must share a side."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.matrix_layout import CPG
from pstl_lightning.datamodules.health.table import Records
from pstl_lightning.datamodules.tables.cells import MISSING, label, numbers
from pstl_lightning.datamodules.tables.names import id_key, match, names_people, person_word, without_point
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Doubles = NDArray[np.float64]
Rows = NDArray[np.intp]
MOST_SEARCHED = 2000
CPGS_COMPARED = 5000
NEIGHBOURS = 10


def outcome_copies(features: Records, rows: Rows, names: list[str], outcomes: Doubles) -> dict[str, str]:
    """Return the features that have an outcome's name, or its values in any unit, rounding or coding."""
    if features.methylation:
        others = [at for at, name in enumerate(features.names) if not CPG.fullmatch(name)][:MOST_SEARCHED]
    else:
        others = list(range(len(features.names)))
    given = [features.names[at] for at in others]
    copies = {given[at]: name for name, at in zip(names, match(names, given), strict=True) if at is not None}
    ranks = pd.DataFrame(outcomes).rank(pct=True).to_numpy() - 0.5
    for name, at in zip(given, others, strict=True):
        cells = features.values[rows, at]
        values = cells.astype(np.float64) if features.methylation else numbers(cells)
        if not features.methylation and np.isfinite(values).sum() < sum(map(bool, cells)) / 2:
            # Labels copy an outcome if they stand for its values, one to one.
            codes = pd.factorize(np.array([label(cell) or None for cell in cells], dtype=object))[0]
            values = np.where(codes < 0, np.nan, codes)
            suspects = [column for column in range(len(names)) if _pair_off(values, outcomes[:, column])]
        else:
            own = pd.Series(values).rank(pct=True).to_numpy()[:, None] - 0.5
            both = np.isfinite(own * ranks)
            sizes = np.sqrt(np.nansum(both * own**2, 0) * np.nansum(both * ranks**2, 0))
            alike = np.flatnonzero(np.abs(np.nansum(own * ranks, 0)) > 0.4 * sizes).tolist()
            suspects = [column for column in alike if _is_copy(values, outcomes[:, column])]
        if suspects:
            copies.setdefault(name, names[suspects[0]])
    return {name: f"a copy of the outcome {outcome}" for name, outcome in copies.items()}


def _shared(values: Doubles, outcome: Doubles) -> tuple[Doubles, Doubles] | None:
    """Return the values that both have, unless they are so few or so alike as to agree by chance."""
    both = np.isfinite(values + outcome)
    pair = values[both], outcome[both]
    if both.sum() < 8 or any(both.sum() - np.unique(side, return_counts=True)[1].max() < 3 for side in pair):
        return None
    return pair


def _pair_off(codes: Doubles, outcome: Doubles) -> bool:
    if (pair := _shared(codes, outcome)) is None:
        return False
    kinds = len(set(pair[0]))
    return kinds <= len(pair[0]) / 3 and kinds == len(set(pair[1])) == len(set(zip(*pair, strict=True)))


def _is_copy(values: Doubles, outcome: Doubles) -> bool:
    """A strong predictor has noise of its own. A copy keeps the subjects' order, or most of their values."""
    if (pair := _shared(values, outcome)) is None:
        return False
    values, outcome = pair
    order = np.corrcoef(pd.Series(values).rank(), pd.Series(outcome).rank())[0, 1]
    ordered = (np.diff(outcome[np.lexsort((outcome, np.sign(order) * values))]) >= 0).all()
    retyped = len(set(outcome[values == outcome])) > 7 and np.mean(values == outcome) > 0.8
    return bool(
        (ordered and abs(order) > 0.95) or retyped or abs(np.corrcoef(values, outcome)[0, 1]) > 0.9999
    )


def families(group: str, subjects: list[str], tables: Sequence[Records]) -> list[str] | None:
    """Return each subject's group, from the column or the pattern ``group``, or None if it is neither."""
    for table in tables:
        if (column := match([group], table.names)[0]) is not None and not table.methylation:
            cells = map(without_point, table.values[:, column])
            return ["" if label(cell) in MISSING else id_key(cell) for cell in cells]
    try:
        found = [re.match(group, name) for name in subjects]
    except re.error as error:
        raise InputError(f"group: {group!r} is no column and no regular expression ({error}).") from error
    if not any(found):
        return None
    return [id_key(hit[min(1, hit.re.groups)] or "") if hit else "" for hit in found]


def people(tables: Sequence[Records]) -> dict[str, list[str]]:
    """Return the columns such as ``patient_id`` in which several samples name the same person or family."""
    found = {}
    for table in tables:
        if table.methylation:
            continue
        for name in table.names:
            if person_word(name) is None:
                continue
            labels = families(name, table.ids, [table]) or []
            if names_people(name, labels) and len(set(labels) - {""}) < sum(map(bool, labels)):
                found[name] = labels
    return found


def near_identical(betas: NDArray[np.float32], rows: Rows) -> list[tuple[int, int]]:
    """Return the pairs of subjects that are far closer than either is to its other neighbours."""
    from sklearn.neighbors import NearestNeighbors

    if len(rows) < 6:
        return []
    sample = pd.DataFrame(betas[:, :: 1 + betas.shape[1] // (2 * CPGS_COMPARED)][rows])
    sample = (sample - sample.mean()).to_numpy(na_value=0)
    varied = np.argsort(-np.square(sample).sum(0), kind="stable")[:CPGS_COMPARED]
    finder = NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(rows) // 2), algorithm="brute")
    distances, neighbours = finder.fit(sample[:, varied]).kneighbors()
    usual = distances[:, -1]
    # The second bound catches a control sample with more copies than there are neighbours.
    near = (distances < 0.5 * np.minimum(usual[:, None], usual[neighbours])) | (
        distances <= np.median(usual) / 5
    )
    return list(zip(np.nonzero(near)[0].tolist(), neighbours[near].tolist(), strict=True))
