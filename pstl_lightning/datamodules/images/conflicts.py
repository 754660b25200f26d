"""Find the pictures that were given two classes."""

import logging
from collections.abc import Sequence

import numpy as np

from pstl_lightning.datamodules.images.sets import ImageSet
from pstl_lightning.datamodules.splits.samples import Indices

log = logging.getLogger(__name__)

_MOST_NAMED = 10


def conflicting_pictures(sets: Sequence[ImageSet]) -> Indices:
    """Name the pictures that occur under two classes, and return their digests. The sets share classes."""
    digests = np.concatenate([images.pictures.digests for images in sets])
    labels = np.concatenate([images.labels for images in sets])
    _, firsts, pictures = np.unique(digests, return_index=True, return_inverse=True)
    first = firsts[pictures]  # (images,): where each image's picture occurs first
    differing = np.flatnonzero(labels != labels[first])
    conflicts = np.unique(digests[differing])
    if len(conflicts):
        pairs = (f"{_named(sets, first[at])} and {_named(sets, at)}" for at in differing[:_MOST_NAMED])
        log.warning(
            f"The labels of {len(conflicts)} picture(s) conflict, so they are not learnt from. Keep one file "
            f"of each: {'; '.join(pairs)}{'; and more' if len(differing) > _MOST_NAMED else ''}."
        )
    return conflicts


def _named(sets: Sequence[ImageSet], index: int) -> str:
    images = sets[0]
    if index >= len(images):
        return _named(sets[1:], index - len(images))
    return f"{images.pictures.name(index)} ({images.classes[images.labels[index]]})"
