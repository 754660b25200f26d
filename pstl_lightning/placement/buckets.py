"""Hard macros filed by where they stand, so that finding those near a point takes constant time."""

from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import cell_of
from pstl_lightning.placement.design import Bools, Design, Floats, Ints

# The few largest macros count as near to everything, so that they need not widen every bucket.
_LARGEST = 12


class Buckets(NamedTuple):
    """A linked list of macros for each tile that holds their centres. The last list is of the largest."""

    pitch: Floats
    """A tile's width and height, which none but the largest macros exceed."""
    columns: int
    rows: int
    large: Bools
    first: Ints  # per bucket; -1 ends a list
    following: Ints  # per node
    bucket: Ints  # per node; -1 until it is filed
    found: Ints


def new_buckets(design: Design) -> Buckets:
    """Return empty buckets."""
    netlist, extent = design.netlist, design.canvas.extent
    outline = netlist.outline * netlist.hard[:, None]
    large = np.zeros(len(outline), dtype=bool)
    large[np.argsort((outline / extent).max(axis=1))[-_LARGEST:]] = True
    pitch = np.maximum(outline[~large].max(axis=0, initial=0), extent / (2 * netlist.hard.sum() ** 0.5 + 1))
    columns, rows = np.ceil(extent / pitch).astype(int).tolist()
    first, (following, bucket, found) = np.full(columns * rows + 1, -1), np.full((3, len(large)), -1)
    return Buckets(pitch, columns, rows, large, first, following, bucket, found)


@kernel
def file_macro(buckets: Buckets, position: Floats, node: int) -> None:
    """Note where ``node`` now stands."""
    column = cell_of(position[node, 0], buckets.pitch[0], buckets.columns)
    row = cell_of(position[node, 1], buckets.pitch[1], buckets.rows)
    old = buckets.bucket[node]
    new = len(buckets.first) - 1 if buckets.large[node] else row * buckets.columns + column
    if new == old:
        return
    if old >= 0 and buckets.first[old] == node:
        buckets.first[old] = buckets.following[node]
    elif old >= 0:
        earlier = buckets.first[old]
        while buckets.following[earlier] != node:
            earlier = buckets.following[earlier]
        buckets.following[earlier] = buckets.following[node]
    buckets.following[node], buckets.first[new], buckets.bucket[node] = buckets.first[new], node, new


@kernel
def _take(buckets: Buckets, bucket: int, count: int) -> int:
    node = buckets.first[bucket]
    while node >= 0:
        buckets.found[count], node = node, buckets.following[node]
        count += 1
    return count


@kernel
def gather(buckets: Buckets, x: float, y: float, across: float, up: float) -> int:
    """List in ``found`` at least the macros whose centres are this near to a point. Return how many."""
    width, height = buckets.pitch[0], buckets.pitch[1]
    c0, c1 = cell_of(x - across, width, buckets.columns), cell_of(x + across, width, buckets.columns)
    count = _take(buckets, len(buckets.first) - 1, 0)
    for row in range(cell_of(y - up, height, buckets.rows), cell_of(y + up, height, buckets.rows) + 1):
        for column in range(c0, c1 + 1):
            count = _take(buckets, row * buckets.columns + column, count)
    return count


@kernel
def trade(position: Floats, first: int, second: int) -> None:
    for axis in range(2):
        position[first, axis], position[second, axis] = position[second, axis], position[first, axis]
