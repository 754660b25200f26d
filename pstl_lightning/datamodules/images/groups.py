"""Find which images belong together: a picture's duplicates, and the pictures of one patient or object."""

from collections.abc import Sequence

import numpy as np

from pstl_lightning.datamodules.images.copies import find_copies
from pstl_lightning.datamodules.images.sets import ImageSet, Indices
from pstl_lightning.datamodules.splits.groups import link


def number_groups(sets: Sequence[ImageSet], find_duplicates: bool) -> list[Indices]:
    """Number each set's images. Repeats, namesakes in ``groups`` and, if asked, duplicates share a number."""
    digests = np.concatenate([images.pictures.digests for images in sets])
    names = [name for images in sets for name in images.groups or [None] * len(images)]
    duplicates = _duplicates(sets, digests) if find_duplicates else ()
    numbers = link(len(digests), [digests.tolist(), names], duplicates)
    return np.split(numbers, np.cumsum([len(images) for images in sets[:-1]]))


def without_repeats(digests: Indices, barred: Indices) -> Indices:
    """Return the index of each picture's first occurrence, leaving out those whose digest is ``barred``."""
    first = np.sort(np.unique(digests, return_index=True)[1])
    return first[~np.isin(digests[first], barred)]


def _duplicates(sets: Sequence[ImageSet], digests: Indices) -> Indices:
    """Return the (pairs, 2) indices of pictures that are resized or recompressed from one original."""
    _, distinct = np.unique(digests, return_index=True)
    classes = np.concatenate([np.array(images.classes)[images.labels] for images in sets])[distinct]
    _, labels, counts = np.unique(classes, return_inverse=True, return_counts=True)
    # What over half of a class looks like is no duplicate.
    most = np.maximum(counts[labels] // 2 - 1, 1)
    sketches = np.concatenate([images.pictures.sketches for images in sets])[distinct]
    return distinct[find_copies(sketches, most)]
