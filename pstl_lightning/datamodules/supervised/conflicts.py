"""Find the samples that were labelled in two ways."""

import logging
from collections.abc import Sequence

import numpy as np

from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.sets import AnyInputs, SampleSet

log = logging.getLogger(__name__)

_MOST_NAMED = 10


def conflicting(sets: Sequence[SampleSet[AnyInputs]], noun: str) -> Indices:
    """Name the samples whose repeats have other labels, and return their digests. The sets share classes.

    Two measurements of one sample may well differ, so numbers never conflict.
    """
    if sets[0].kind == "regression":
        return np.empty(0, np.int64)
    digests = np.concatenate([samples.inputs.digests for samples in sets])
    labels = np.concatenate([samples.labels for samples in sets]).reshape(len(digests), -1)
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    first = firsts[inverse]  # (samples,): where each one's input occurs first
    differing = np.flatnonzero((labels != labels[first]).any(1))
    conflicts = np.unique(digests[differing])
    if len(conflicts):
        pairs = (f"{_named(sets, first[at])} and {_named(sets, at)}" for at in differing[:_MOST_NAMED])
        log.warning(
            f"The labels of {len(conflicts)} of the {noun} conflict, so they are not learnt from. Keep one "
            f"of each: {'; '.join(pairs)}{'; and more' if len(differing) > _MOST_NAMED else ''}."
        )
    return conflicts


def _named(sets: Sequence[SampleSet[AnyInputs]], index: int) -> str:
    samples = sets[0]
    if index >= len(samples):
        return _named(sets[1:], index - len(samples))
    labels = np.atleast_1d(np.array(samples.classes)[samples.labels[index]])
    return f"{samples.inputs.name(index)} ({', '.join(labels) or 'no label'})"
