"""Whether data suits a preparation that was fitted on other data, and how one's inputs give the other's."""

import logging

import numpy as np

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.encoders import Singles, SurveyCode
from pstl_lightning.datamodules.health.preparation import Doubles, Preparation, fit_ridge, pseudonyms
from pstl_lightning.datamodules.health.table import Records
from pstl_lightning.datamodules.tables.names import match
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

FEWEST_TO_BRIDGE = 10
MOST_GAPS = 0.5
"""The share of its inputs that a subject may lack and be predicted, unless ``max_absent`` allows more."""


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
        f"({len(absent) / len(names):.1%}) are absent, such as {listed(absent, 3, quoted=True)}"
    )
    if len(absent) > max_absent * len(names) or len(absent) == len(names):
        raise InputError(
            f"{said}. Train on the {things} that both have, or raise max_absent from {max_absent:g}."
        )
    if absent:
        log.warning("%s. They count as missing.", said)


def judge_subjects(
    preparation: Preparation, records: Records, max_absent: float
) -> tuple[list[bool], list[str]]:
    """Return who has too little to be told from an average subject, and a warning for each subject."""
    doubts = preparation.doubts(records)
    empty = [share == 1 or share > max(MOST_GAPS, max_absent) for share, _ in doubts]
    notes = [
        f"not predicted; {note}" if blank else note for blank, (_, note) in zip(empty, doubts, strict=True)
    ]
    if all(empty):
        raise InputError(
            f"{records.file}: no subject has enough that the model knows ({doubts[0][1][:200]}). "
            "Code the answers as in training, or raise max_absent."
        )
    if any(notes):
        log.warning(
            "%s: %d subject(s) have missing or unknown inputs, and %d have too few to predict. "
            "The column 'warning' says which.",
            records.file,
            sum(map(bool, notes)),
            sum(empty),
        )
    return empty, notes


def check_answers(preparation: Preparation, records: Records) -> None:
    """Refuse to score a survey in which a question is coded otherwise than in training."""
    if not records.methylation:
        assert isinstance(preparation.encoder, SurveyCode)
        if recoded := preparation.encoder.recoded(records, preparation.columns(records)):
            raise InputError(
                f"{records.file}: the model knows none of the answers to {listed(recoded, 3, quoted=True)}. "
                "Code them as in training, or remove the column."
            )


def may_have_trained(preparation: Preparation, cohort: Cohort) -> bool:
    """Tell whether most of the least and greatest outcomes that were trained on occur in this cohort."""
    scales, found = preparation.scales, []
    for low, span, at in zip(scales.low, scales.span, match(scales.names, cohort.outcome_names), strict=True):
        if at is not None:
            found += [np.isclose(cohort.outcomes[:, at], end, 1e-9, 1e-12).any() for end in (low, low + span)]
    return bool(sum(found) > len(found) / 2)


def outcomes_of(preparation: Preparation, cohort: Cohort) -> Doubles:
    """Return the cohort's outcomes in the preparation's order, with NaN for those that it lacks."""
    names = preparation.scales.names
    columns = match(names, cohort.outcome_names)
    if all(column is None for column in columns):
        raise InputError(
            f"outcomes: the file has none of the checkpoint's, such as {listed(names, 3, quoted=True)}."
        )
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
        shared = {
            at: place for at, place in enumerate(cohort.find(pseudonyms(subjects))) if place is not None
        }
        if len(shared) >= FEWEST_TO_BRIDGE:
            theirs = old.inputs(records, cohort.rows[list(shared.values())])
            return fit_ridge(inputs[list(shared)], theirs)[:2]
    return None
