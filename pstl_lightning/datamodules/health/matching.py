"""Whether data suits a preparation that was fitted on other data, and how one's inputs give the other's."""

import logging

import numpy as np

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.encoders import Singles
from pstl_lightning.datamodules.health.preparation import Doubles, Preparation, fit_ridge
from pstl_lightning.datamodules.health.subject_ids import match
from pstl_lightning.datamodules.health.tables.cells import examples
from pstl_lightning.datamodules.health.tables.table import Records
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

FEWEST_TO_BRIDGE = 10
MOST_GAPS = 0.5
"""The share of its CpGs that one new subject may lack, unless ``max_absent`` allows more."""


def check_features(preparation: Preparation, records: Records, max_absent: float) -> None:
    """Report the CpGs or questions that ``records`` lacks, and refuse it if they are too many."""
    if records.methylation != (preparation.kind == "methylation"):
        raise InputError(
            f"{records.file} is {'a methylation matrix' if records.methylation else 'a survey'}, but the "
            f"network was trained on {preparation.kind} data. Give such a file, or adapt the network first."
        )
    absent, names = preparation.absent(records), preparation.encoder.names
    things = "CpGs" if records.methylation else "questions"
    said = (
        f"{records.file}: {len(absent):,} of the checkpoint's {len(names):,} {things} "
        f"({len(absent) / len(names):.1%}) are absent, such as {examples(absent)}"
    )
    if len(absent) > max_absent * len(names) or len(absent) == len(names):
        raise InputError(
            f"{said}. Train on the {things} that both have, or raise max_absent from {max_absent:g}."
        )
    if absent:
        log.warning("%s. They count as missing values.", said)


def check_subjects(preparation: Preparation, records: Records, max_absent: float) -> None:
    """Refuse a failed array, which would be predicted as an average subject."""
    if not records.methylation:
        return
    names = preparation.encoder.names
    used = np.zeros(len(records.names), dtype=bool)
    used[[column for column in match(names, records.names) if column is not None]] = True
    gaps = 1 - np.array([(used & ~np.isnan(betas)).sum() for betas in records.values]) / len(names)
    most = max(MOST_GAPS, max_absent)
    if failed := [records.ids[row] for row in np.flatnonzero(gaps > most)]:
        raise InputError(
            f"{records.file}: {len(failed)} subject(s) lack over {most:.0%} of the CpGs, such as "
            f"{examples(failed)}. Remove them, or raise max_absent."
        )
    if sparse := [records.ids[row] for row in np.flatnonzero(gaps > max_absent)]:
        log.warning("%s: %s lack over %.0f%% of the CpGs.", records.file, examples(sparse), 100 * max_absent)


def outcomes_of(preparation: Preparation, cohort: Cohort) -> Doubles:
    """Return the cohort's outcomes in the preparation's order, with NaN for those that it lacks."""
    names = preparation.scales.names
    columns = match(names, cohort.outcome_names)
    if all(column is None for column in columns):
        raise InputError(f"outcomes: the file has none of the checkpoint's, such as {examples(names)}.")
    unknown = np.full(len(cohort.subjects), np.nan)
    return np.stack([unknown if at is None else cohort.outcomes[:, at] for at in columns], axis=1)


def bridge(
    old: Preparation, subjects: list[str], inputs: Singles, cohorts: list[Cohort]
) -> tuple[Doubles, Doubles] | None:
    """Return the weights and offset that best turn these subjects' ``inputs`` into what ``old`` gives them.

    The first of ``cohorts`` that has these subjects in a form that ``old`` reads is used. No outcome is.
    """
    for cohort in cohorts:
        records = cohort.features
        if (
            records.methylation != (old.kind == "methylation")
            or len(old.absent(records)) > len(old.encoder.names) / 2
        ):
            continue
        shared = {at: place for at, place in enumerate(match(subjects, cohort.subjects)) if place is not None}
        if len(shared) >= FEWEST_TO_BRIDGE:
            theirs = old.inputs(records, cohort.rows[list(shared.values())])
            return fit_ridge(inputs[list(shared)], theirs)[:2]
    return None
