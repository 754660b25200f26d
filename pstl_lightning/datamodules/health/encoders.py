"""From a subject's features to a network's inputs, by what was fitted on the training subjects."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.subject_ids import loose
from pstl_lightning.datamodules.health.tables.cells import MISSING_NUMBER, examples, label, numbers
from pstl_lightning.datamodules.health.tables.table import Records
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Singles = NDArray[np.float32]
Places = NDArray[np.intp]
"""Rows of ``Records.values``, or its column for each of an encoder's names, with -1 for an absent one."""

MAX_QUESTIONS = 2000
FEWEST_PER_ANSWER, MOST_ANSWERS = 3, 50
_VALUES_PER_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Components:
    """Principal components of centred betas. A missing beta counts as its CpG's mean."""

    names: list[str]
    mean: Singles
    deviation: Singles
    loadings: NDArray[np.float16]
    """CpGs by components. They are most of a checkpoint, so they are rounded, before their first use."""

    @classmethod
    def fit(cls, records: Records, rows: Places, most: int) -> "Components":
        """Decompose the smaller of the two cross-products, so that time and memory are linear in the CpGs."""
        subjects, cpgs = len(rows), len(records.names)
        mean, deviation = np.zeros((2, cpgs), np.float32)
        gram = np.zeros((subjects, subjects) if subjects < cpgs else (0, 0))
        for span in _spans(cpgs, subjects):
            block = _block(records.values, rows, span)
            gaps = np.isnan(block)
            block[gaps] = 0
            seen = np.maximum(subjects - gaps.sum(1), 1)
            mean[span] = block.sum(1, dtype=np.float64) / seen
            block -= mean[span, None]
            block[gaps] = 0
            deviation[span] = np.sqrt(np.einsum("ij,ij->i", block, block) / seen)
            if gram.size:
                gram += block.T @ block
        kept = np.flatnonzero(deviation > 0)
        if not kept.size:
            raise InputError(f"{records.file}: no CpG varies between the training subjects. Check the file.")
        mean = mean[kept]
        blocks = _centred(records.values, rows, kept, mean)
        if gram.size:
            variances, vectors = _leading(gram, most)
            weights = (vectors / np.sqrt(variances)).astype(np.float32)
            loadings = np.empty((len(kept), len(variances)), np.float16)
            for span, block in blocks:
                loadings[span] = block @ weights
        else:
            whole = np.concatenate([block for _, block in blocks]).astype(np.float64)
            loadings = _leading(whole @ whole.T, min(most, subjects - 1))[1].astype(np.float16)
        return cls([records.names[at] for at in kept], mean, deviation[kept], loadings)

    def encode(self, records: Records, rows: Places, columns: Places) -> Singles:
        inputs = np.zeros((len(rows), self.loadings.shape[1]))
        for span, block in _centred(records.values, rows, columns, self.mean):
            inputs += block.T @ self.loadings[span].astype(np.float32)
        return inputs.astype(np.float32)

    def per_cpg(self, slopes: Singles) -> Singles:
        """Turn slopes per component, a row for each outcome, into slopes per standard deviation of a CpG."""
        spans = _spans(*self.loadings.shape)
        return (
            np.hstack([slopes @ self.loadings[span].astype(np.float32).T for span in spans]) * self.deviation
        )


def _spans(cpgs: int, subjects: int) -> Iterator[slice]:
    size = max(256, _VALUES_PER_BLOCK // subjects)
    return (slice(start, start + size) for start in range(0, cpgs, size))


def _block(values: Singles, rows: Places, columns: Places | slice) -> Singles:
    """Return a copy, CpGs by subjects, laid out alike for both orientations so that they round alike."""
    return np.ascontiguousarray(values.T[columns].take(rows, axis=1))


def _centred(
    values: Singles, rows: Places, columns: Places, mean: Singles
) -> Iterator[tuple[slice, Singles]]:
    for span in _spans(len(columns), len(rows)):
        block = _block(values, rows, columns[span])
        block -= mean[span, None]
        block[np.isnan(block)] = 0
        block[columns[span] < 0] = 0
        yield span, block


def _leading(product: NDArray[np.float64], most: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the largest eigenvalues above rounding error, and their vectors with a fixed sign."""
    values, vectors = np.linalg.eigh(product)
    count = min(most, len(values), int((values > 1e-6 * values[-1]).sum()))
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    return values, vectors * np.sign(vectors[np.abs(vectors).argmax(0), np.arange(count)])


@dataclass(frozen=True, eq=False)
class SurveyCode:
    """Per question, its number if it has one, and a 0 or 1 for each common answer, "missing" included."""

    names: list[str]
    answers: list[list[str]]
    median: NDArray[np.float64]
    deviation: NDArray[np.float64]
    """Zero for a question that is not answered in numbers."""

    @classmethod
    def fit(cls, records: Records, rows: Places) -> "SurveyCode":
        if len(records.names) > MAX_QUESTIONS:
            raise InputError(
                f"{records.file} has {len(records.names):,} columns, and a survey at most {MAX_QUESTIONS:,}. "
                "If it is a methylation matrix, set kind: methylation."
            )
        fitted, mixed, unused = {}, [], []
        for column in sorted(range(len(records.names)), key=lambda at: loose(records.names[at])):
            name, cells = records.names[column], records.values[rows, column]
            values = numbers(cells)
            given = values[~np.isnan(values)]
            numeric = len(given) > sum(label(cell) not in MISSING_NUMBER for cell in cells) / 2
            median, deviation = (np.median(given), given.std()) if numeric else (0.0, 0.0)
            counts = Counter(
                _answer(cell, value, deviation > 0) for cell, value in zip(cells, values, strict=True)
            )
            counts.pop(None, None)
            if deviation > 0 and (words := sorted(word for word in counts if word)):
                mixed.append(f"{name}: {words[0]}")
            common = [
                str(word) for word, count in counts.most_common(MOST_ANSWERS) if count >= FEWEST_PER_ANSWER
            ]
            # Dates, free text and further ids have no common answer, and a constant has only one.
            if deviation > 0 or (any(common) and len(counts) > 1):
                fitted[name] = sorted(common), median, deviation
            else:
                unused.append(name)
        if not fitted:
            raise InputError(f"{records.file} has no column of numbers or repeated answers. Check the file.")
        if mixed:
            log.warning("%s: text among numbers counts as a label, as in %s.", records.file, examples(mixed))
        if unused:
            log.warning(
                "%s: leaving out %d column(s) that are constant or never repeat an answer: %s.",
                *(records.file, len(unused), examples(unused)),
            )
        answers, medians, deviations = zip(*fitted.values(), strict=True)
        return cls(list(fitted), list(answers), np.array(medians), np.array(deviations))

    def encode(self, records: Records, rows: Places, columns: Places) -> Singles:
        from sklearn.preprocessing import OneHotEncoder

        inputs = []
        for column, answers, median, deviation in zip(
            columns, self.answers, self.median, self.deviation, strict=True
        ):
            cells = records.values[rows, column] if column >= 0 else [""] * len(rows)
            values = numbers(cells)
            if deviation > 0:
                # Halved, a number varies as much as an evenly split yes or no.
                inputs.append(np.nan_to_num((values - median) / deviation).clip(-5, 5)[:, None] / 2)
            given = [_answer(cell, value, deviation > 0) for cell, value in zip(cells, values, strict=True)]
            if answers:
                coder = OneHotEncoder(categories=[answers], handle_unknown="ignore", sparse_output=False)
                inputs.append(coder.fit_transform(np.array(given, dtype=object)[:, None]))
        return np.hstack(inputs).astype(np.float32)


def _answer(cell: str, value: float, numeric: bool) -> str | None:
    """Return a cell's label: empty if it is missing, and None if it is used as a number."""
    if not np.isnan(value):
        return None if numeric else repr(float(value))
    return "" if numeric and label(cell) in MISSING_NUMBER else label(cell)
