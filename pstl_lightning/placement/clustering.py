"""Merge the standard cells of a flat netlist into soft macros.

Only connections and areas decide, so one netlist always gives the same soft macros, wherever it is placed.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from scipy import sparse

from pstl_lightning.placement.design import Bools, Floats, Ints, Kind, Netlist, Nets, Pin, pack_nets

MOST_CLUSTERS = 900
CELLS_PER_CLUSTER = 4
# A larger net, such as a clock, says little about which cells belong together.
LARGEST_TELLING_NET = 32


def cluster(netlist: Netlist) -> tuple[Netlist, Ints]:
    """Return a netlist with no standard cells, and the node in it that stands for each given node.

    A soft macro is a square of its cells' area, at their centre of gravity. A fixed cell stays on its own.
    """
    loose = (netlist.kind == Kind.CELL) & ~netlist.fixed
    size = np.where((netlist.kind == Kind.PORT)[:, None], 0.0, netlist.size)
    kind = np.where(netlist.kind == Kind.CELL, Kind.SOFT, netlist.kind)
    if not loose.any():
        return replace(netlist, kind=kind, size=size), np.arange(len(kind))
    kept = np.flatnonzero(~loose)
    area = np.maximum(netlist.area[loose], 1e-12)
    group = _groups(_affinity(netlist.nets, loose), area)
    count = int(group.max()) + 1
    owner = np.cumsum(~loose) - 1
    owner[loose] = len(kept) + group

    # Measured from one of its cells, a cluster whose cells coincide gets exactly their position.
    cells, total = netlist.position[loose], np.bincount(group, area)
    centre = cells[np.unique(group, return_index=True)[1]]
    np.add.at(centre, group, (cells - centre[group]) * (area / total[group])[:, None])
    clustered = Netlist(
        names=(*(netlist.names[node] for node in kept), *(f"Grp_{index}" for index in range(count))),
        kind=np.append(kind[kept], np.full(count, Kind.SOFT)),
        size=np.vstack([size[kept], np.sqrt(total)[:, None].repeat(2, axis=1)]),
        position=np.vstack([netlist.position[kept], centre]),
        orientation=np.pad(netlist.orientation[kept], (0, count)),
        fixed=np.pad(netlist.fixed[kept], (0, count)),
        number=np.arange(len(kept) + count),
        nets=_merged_nets(netlist.nets, owner, loose),
    )
    return clustered, owner


def _affinity(nets: Nets, loose: Bools) -> sparse.csr_array:
    """Return how strongly each two loose cells are tied: a net of k pins adds its weight over k - 1."""
    degree = np.diff(nets.start)
    strength = np.where(degree <= LARGEST_TELLING_NET, nets.weight / np.maximum(degree - 1, 1), 0)
    net = nets.net_of_pin
    pins = sparse.csr_array((np.sqrt(strength)[net], (nets.node, net)), shape=(len(loose), len(degree)))
    pins = pins[np.flatnonzero(loose)]
    pins.eliminate_zeros()
    return pins @ pins.T


def _groups(affinity: sparse.csr_array, area: Floats) -> Ints:
    """Pair off the groups that are most strongly tied for their area, round by round."""
    wanted = min(MOST_CLUSTERS, -(-len(area) // CELLS_PER_CLUSTER))
    largest = 2 * area.sum() / wanted
    group = np.arange(len(area))
    while len(area) > wanted:
        ties = sparse.triu(affinity, k=1).tocoo()
        joint = area[ties.row] + area[ties.col]
        order = np.lexsort((ties.col, ties.row, -ties.data / joint))
        order = order[joint[order] <= largest]
        pairs = np.stack([ties.row[order], ties.col[order]], axis=1)
        if not len(pairs):  # What remains is unconnected: join the smallest.
            pairs = np.argsort(area, kind="stable")[: len(area) // 2 * 2].reshape(-1, 2)
        merged = _pair_off(pairs, len(area), most=min(len(area) - wanted, len(area) // 5 + 1))
        members = sparse.csr_array((np.ones(len(area)), (merged, np.arange(len(area)))))
        affinity, area, group = members @ affinity @ members.T, members @ area, merged[group]
    return group


def _pair_off(pairs: Ints, count: int, most: int) -> Ints:
    """Join up to ``most`` of the pairs, in order, each group at most once; return the new group numbers."""
    leader = np.arange(count)
    taken: set[int] = set()
    for first, second in pairs.tolist():
        if first not in taken and second not in taken:
            taken.update((first, second))
            leader[second] = first
            if len(taken) == 2 * most:
                break
    return np.unique(leader, return_inverse=True)[1]


def _merged_nets(nets: Nets, owner: Ints, loose: Bools) -> Nets:
    """Drop the nets inside one soft macro, and add up the weights of those that have become the same."""
    offset = np.where(loose[nets.node, None], 0.0, nets.offset)
    pins: list[Pin] = list(zip(owner[nets.node].tolist(), *offset.T.tolist(), strict=True))
    weights: Counter[tuple[Pin, ...]] = Counter()
    for start, stop, weight in zip(nets.start[:-1], nets.start[1:], nets.weight.tolist(), strict=True):
        if sinks := set(pins[start + 1 : stop]) - {pins[start]}:
            weights[(pins[start], *sorted(sinks))] += weight
    return pack_nets(list(weights), weights.values())
