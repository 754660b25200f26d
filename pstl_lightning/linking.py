"""Number the groups of samples that must stay together, in a split or a fold."""

from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray


def link(samples: int, labellings: Iterable[Iterable[Hashable]], pairs: ArrayLike = ()) -> NDArray[np.int64]:
    """Return, for each sample, the first one that labels and pairs link it to, however indirectly.

    Args:
        samples: How many there are.
        labellings: Each has a label per sample, such as its family. None links nothing.
        pairs: (pairs, 2) indices of samples.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    alike: list[tuple[int, int]] = []
    for labels in labellings:
        first: dict[Hashable, int] = {}
        alike += [(at, first.setdefault(label, at)) for at, label in enumerate(labels) if label is not None]
    edges = np.concatenate([np.asarray(some, np.int64).reshape(-1, 2) for some in (alike, pairs)])
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(samples, samples))
    _, components = connected_components(graph, directed=False)
    _, first_members = np.unique(components, return_index=True)
    return np.asarray(first_members[components], np.int64)
