"""From a subject's features to a network's inputs, by what was fitted on the training subjects."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.subject_ids import digest
from pstl_lightning.datamodules.health.table import Records
from pstl_lightning.datamodules.tables.cells import MISSING_NUMBER, label, numbers
from pstl_lightning.datamodules.tables.names import loose
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

Singles = NDArray[np.float32]
Places = NDArray[np.intp]
"""Rows of ``Records.values``, or its column for each of an encoder's names, with -1 for an absent one."""

MAX_QUESTIONS = 2000
FEWEST_PER_ANSWER, MOST_ANSWERS = 3, 50
FEW_GAPS = 0.05
"""The share of a subject's betas that may simply count as their CpGs' means."""
FAR_OUT = 8.0
"""The number of standard deviations past which an answer is more likely in another unit."""
_VALUES_PER_BLOCK = 1 << 20
_SYNONYMS = {"y": "yes", "true": "yes", "n": "no", "false": "no", "m": "male", "f": "female"}


@dataclass(frozen=True, eq=False)
class Components:
    """Principal components of centred betas. Missing betas are estimated from the subject's other ones."""

    names: list[str]
    mean: Singles
    deviation: Singles
    loadings: NDArray[np.float16]
    """CpGs by components. They are most of a checkpoint, so they are rounded, before their first use."""
    shrinkage: list[float]
    """Per component, a CpG's mean variance over the component's own."""

    @classmethod
    def fit(cls, records: Records, rows: Places, most: int) -> "Components":
        """Decompose the smaller of the two cross-products, so that time and memory are linear in the CpGs."""
        subjects, cpgs = len(rows), len(records.names)
        mean, deviation = np.zeros((2, cpgs), np.float32)
        gram = np.zeros((subjects, subjects) if subjects < cpgs else (0, 0))
        unused = np.array([name in records.unused for name in records.names])
        for span in _spans(cpgs, subjects):
            block = _block(records.values, rows, span)
            block[unused[span]] = 0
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
            for span, block, _ in blocks:
                loadings[span] = block @ weights
        else:
            whole = np.concatenate([block for _, block, _ in blocks]).astype(np.float64)
            variances, vectors = _leading(whole @ whole.T, min(most, subjects - 1))
            loadings = vectors.astype(np.float16)
        shrinkage = np.square(deviation[kept]).mean() * subjects / variances
        return cls([records.names[at] for at in kept], mean, deviation[kept], loadings, shrinkage.tolist())

    def encode(self, records: Records, rows: Places, columns: Places) -> Singles:
        inputs, gaps = np.zeros((len(rows), self.loadings.shape[1])), np.zeros(len(rows))
        for span, block, counts in _centred(records.values, rows, columns, self.mean):
            inputs += block.T @ self.loadings[span].astype(np.float32)
            gaps += counts
        absent, many = self._overlap(columns < 0), gaps > FEW_GAPS * len(columns)
        if (columns < 0).any():
            inputs[~many] = self._completed(inputs[~many], absent)
        for at in np.flatnonzero(many):
            own = self._overlap(np.isnan(records.values[rows[at], columns]) & (columns >= 0))
            inputs[at] = self._completed(inputs[at], absent + own)
        return inputs.astype(np.float32)

    def _overlap(self, missing: NDArray[np.bool_]) -> NDArray[np.float64]:
        loadings = self.loadings[missing].astype(np.float32)
        return np.asarray(loadings.T @ loadings, dtype=np.float64)

    def _completed(self, inputs: NDArray[np.float64], overlap: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add what probabilistic PCA expects of the missing CpGs. Their means would shrink the result."""
        seen = np.diag(1 + np.array(self.shrinkage)) - overlap
        return inputs + np.linalg.solve(seen, inputs.T).T @ overlap

    def doubts(self, records: Records, columns: Places) -> list[tuple[float, str]]:
        """Return the share of the CpGs that each subject lacks, and that in words."""
        given = columns[columns >= 0]
        counts = [len(columns) - np.count_nonzero(~np.isnan(betas[given])) for betas in records.values]
        return [(n / len(columns), f"lacks {n} of {len(columns)} CpGs" if n else "") for n in counts]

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
) -> Iterator[tuple[slice, Singles, NDArray[np.intp]]]:
    for span in _spans(len(columns), len(rows)):
        block = _block(values, rows, columns[span])
        block -= mean[span, None]
        block[columns[span] < 0] = 0
        gaps = np.isnan(block)
        block[gaps] = 0
        yield span, block, gaps.sum(0) if gaps.any() else np.zeros(len(rows), np.intp)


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
    """Their digests, so that a saved model holds nobody's words."""
    median: NDArray[np.float64]
    deviation: NDArray[np.float64]
    """Zero for a question that is not answered in numbers."""

    @classmethod
    def fit(cls, records: Records, rows: Places) -> "SurveyCode":
        if len(records.names) - len(records.unused) > MAX_QUESTIONS:
            raise InputError(
                f"{records.file} has {len(records.names):,} columns, and a survey at most {MAX_QUESTIONS:,}. "
                "If it is a methylation matrix, set kind: methylation."
            )
        fitted, mixed, unused = {}, [], []
        for column in sorted(range(len(records.names)), key=lambda at: loose(records.names[at])):
            name, cells = records.names[column], records.values[rows, column]
            if name in records.unused:
                continue
            values = numbers(cells)
            given = values[~np.isnan(values)]
            numeric = len(given) > sum(label(cell) not in MISSING_NUMBER for cell in cells) / 2
            median, deviation = (np.median(given), given.std()) if numeric else (0.0, 0.0)
            words = (_answer(cell, value, deviation > 0) for cell, value in zip(cells, values, strict=True))
            counts = Counter(_SYNONYMS.get(word, word) for word in words if word is not None)
            if deviation > 0 and any(counts):
                mixed.append(name)
            common = [
                str(word) for word, count in counts.most_common(MOST_ANSWERS) if count >= FEWEST_PER_ANSWER
            ]
            # In free text most answers are rare, and a constant has only one.
            shared = sum(count for word, count in counts.items() if word and count >= FEWEST_PER_ANSWER)
            if deviation > 0 or (len(counts) > 1 and shared > (counts.total() - counts[""]) / 3):
                fitted[name] = [digest(word) for word in sorted(common)], median, deviation
            else:
                unused.append(name)
        if not fitted:
            raise InputError(f"{records.file} has no column of numbers or repeated answers. Check the file.")
        if mixed:
            log.warning(
                "%s: text among numbers counts as a label in %s.", records.file, listed(mixed, 3, quoted=True)
            )
        if unused:
            log.warning(
                "%s: leaving out %d column(s) (constant, or free text): %s.",
                *(records.file, len(unused), listed(unused, 10, quoted=True)),
            )
        answers, medians, deviations = zip(*fitted.values(), strict=True)
        return cls(list(fitted), list(answers), np.array(medians), np.array(deviations))

    def encode(self, records: Records, rows: Places, columns: Places) -> Singles:
        inputs = []
        for answers, deviation, (_, scores, found) in zip(
            self.answers, self.deviation, self._read(records, rows, columns), strict=True
        ):
            if deviation > 0:
                # Halved, a number varies as much as an evenly split yes or no.
                inputs.append(np.nan_to_num(scores).clip(-5, 5)[:, None] / 2)
            inputs.append(found[:, None] == np.arange(len(answers)))
        return np.hstack(inputs).astype(np.float32)

    def doubts(self, records: Records, columns: Places) -> list[tuple[float, str]]:
        """Return the share of the questions that tell nothing about each subject, and those in words."""
        # Each is questions by subjects.
        blank, scores, found = map(
            np.array, zip(*self._read(records, np.arange(len(records.ids)), columns), strict=True)
        )
        unread = np.isnan(scores) & ((found < 0) | (columns < 0)[:, None])
        faults = {
            "unknown answer": unread & ~blank,
            "no answer": unread & blank,
            "out of range": np.abs(scores) > FAR_OUT,
        }
        names, doubts = np.array(self.names), []
        for row in range(len(records.ids)):
            said = [
                f"{fault}: {', '.join(names[at[:, row]])}" for fault, at in faults.items() if at[:, row].any()
            ]
            share = 1.0 if (unread | blank)[:, row].all() else unread[:, row].mean()
            doubts.append((share, "no answers" if blank[:, row].all() else "; ".join(said)))
        return doubts

    def recoded(self, records: Records, columns: Places) -> list[str]:
        """Return the questions with many answers, none of which is known."""
        read = zip(self.names, self._read(records, np.arange(len(records.ids)), columns), strict=True)
        return [
            name
            for name, (blank, scores, found) in read
            if (~blank).sum() >= 10 and (blank | (np.isnan(scores) & (found < 0))).all()
        ]

    def _read(
        self, records: Records, rows: Places, columns: Places
    ) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.float64], Places]]:
        """Per question, yield who left it blank, the standard scores, and each answer's place or -1."""
        for column, answers, median, deviation in zip(
            columns, self.answers, self.median, self.deviation, strict=True
        ):
            cells = records.values[rows, column] if column >= 0 else [""] * len(rows)
            values = numbers(cells)
            words = [_answer(cell, value, deviation > 0) for cell, value in zip(cells, values, strict=True)]
            places = {word: _place(word, answers) for word in set(words)}
            scores = (values - median) / (deviation or np.nan)
            yield np.array([word == "" for word in words]), scores, np.array([places[word] for word in words])


def _place(word: str | None, answers: list[str]) -> int:
    spellings = () if word is None else map(digest, (word, _SYNONYMS.get(word, word)))
    return next((answers.index(spelling) for spelling in spellings if spelling in answers), -1)


def _answer(cell: str, value: float, numeric: bool) -> str | None:
    """Return a cell's label: empty if it is missing, and None if it is used as a number."""
    if not np.isnan(value):
        return None if numeric else repr(float(value))
    return "" if numeric and label(cell) in MISSING_NUMBER else label(cell)
