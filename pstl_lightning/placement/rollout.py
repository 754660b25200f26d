"""Put the hard macros on the grid one by one, each in the allowed cell that its weighted maps favour.

The result is an episode of the environment: its cells are allowed in any order of placing. All maps but
density are the sum of a term per column and a term per row, so a step need look only at the cells
near their least.
"""

from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.buckets import Buckets, file_macro, gather, new_buckets, trade
from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import cell_of
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Ints, Keepouts
from pstl_lightning.placement.legality import collides

# In grid cells: the squared distance to where the guide has the macro, the mean length of its wires, how
# many hard macros stand nearby, and the distance to the lower left corner.
DISTANCE, WIRELENGTH, DENSITY, CORNER = range(4)
EXCHANGE_PASSES = 6
EXCHANGE_TILES = 6  # how far from its guide a macro looks for another to trade with


class _Macros(NamedTuple):
    """Node ``k`` has the links ``start[k]:start[k + 1]``, whose weights sum to 1."""

    keepouts: Keepouts
    outline: Floats
    fixed: Bools
    start: Ints
    other: Ints
    offset: Floats
    weight: Floats


class GridPlacer:
    """Places one design's hard macros."""

    def __init__(self, design: Design) -> None:
        self.design = design
        netlist, hard = design.netlist, np.flatnonzero(design.netlist.hard)
        # The fixed macros, which stand from the start, and then the others by falling area.
        self.order: Ints = hard[np.lexsort((-netlist.area[hard], ~netlist.fixed[hard]))]
        self.standing = int(netlist.fixed[hard].sum())
        links, count = netlist.links, len(netlist.names)
        node, other = links.ends.T.ravel(), links.ends[:, ::-1].T.ravel()
        weight = np.tile(links.weight, 2)
        weight = weight / np.bincount(node, weight, count)[node]
        by_node = np.argsort(node, kind="stable")
        start = np.searchsorted(node[by_node], np.arange(count + 1))
        offset = np.vstack([links.offset, -links.offset])
        wires = start, other[by_node], offset[by_node], weight[by_node]
        self._macros = _Macros(design.keepouts, netlist.outline, netlist.fixed, *wires)

    def place(self, guide: Floats, weights: Floats) -> tuple[Floats, Ints]:
        """Return ``guide`` with its hard macros on the grid, and the macros for which no cell was left.

        ``weights`` is (nodes, 3), for the maps before ``CORNER``. After a dead end the macros are drawn
        toward one corner, and at last packed into it whatever the guide and the weights say.
        """
        canvas, order = self.design.canvas, self._outside_in(guide)
        grid = (canvas.rows, canvas.columns)
        for corner in (0.0, 4.0, 16.0, None):
            maps = np.column_stack([weights, np.full(len(weights), corner or 0.0)])
            choosing = maps
            if corner is None:
                order, choosing = self.order, np.tile([0.0, 0.0, 0.0, 1.0], (len(guide), 1))
            position, buckets = guide.copy(), new_buckets(self.design)
            scratch = np.zeros(grid), np.zeros((2, max(grid)))
            done = _place(canvas, self._macros, buckets, order, self.standing, choosing, position, *scratch)
            if done == len(order):
                movable, partners = order[self.standing :], np.empty(len(order) + 1, dtype=np.int64)
                _exchange(canvas, self._macros, buckets, movable, maps, guide, position, partners)
                break
        return position, order[done:]

    def _outside_in(self, guide: Floats) -> Ints:
        """Take large macros first, then those far from the wires, which so keep the middle to themselves."""
        links, movable = self.design.netlist.links, self.order[self.standing :]
        heart = links.weight @ guide[links.ends[:, 0]] / (links.weight.sum() or 1)
        remoteness = np.hypot(*(guide[movable] - heart).T)
        cells = np.ceil(self._macros.outline[movable] / self.design.canvas.pitch).clip(1).prod(axis=1)
        size = np.ceil(np.log2(cells))
        return np.append(self.order[: self.standing], movable[np.lexsort((-remoteness, -size))])


@kernel
def _axis_costs(
    macros: _Macros,
    weights: Floats,
    position: Floats,
    node: int,
    axis: int,
    pitch: float,
    unit: float,
    out: Floats,
) -> None:
    for cell in range(out.shape[1]):
        centre = (cell + 0.5) * pitch
        out[axis, cell] = (
            weights[node, DISTANCE] * ((centre - position[node, axis]) / unit) ** 2
            + weights[node, CORNER] * centre / unit
        )
    for link in range(macros.start[node], macros.start[node + 1]):
        end = position[macros.other[link], axis] - macros.offset[link, axis]
        price = weights[node, WIRELENGTH] * macros.weight[link] / unit
        for cell in range(out.shape[1]):
            out[axis, cell] += price * abs((cell + 0.5) * pitch - end)


@kernel
def _best_cell(
    canvas: Canvas,
    macros: _Macros,
    buckets: Buckets,
    position: Floats,
    node: int,
    along: Floats,
    nearby: Floats,
    weight: float,
    bonus: float,
) -> bool:
    """Put ``node`` on the free cell that costs least, if there is one.

    The costs ``along`` each axis are convex, so the search walks out from their least. It stops where even
    ``bonus``, the least that ``weight`` times ``nearby`` can be, would not make a cell the best.
    """
    gw, gh, least = canvas.width / canvas.columns, canvas.height / canvas.rows, np.inf
    middle, centre = _lowest(along[1, : canvas.rows]), _lowest(along[0, : canvas.columns])
    for up in range(2):
        for row in range(middle + up, canvas.rows if up else -1, 2 * up - 1):
            if along[0, centre] + along[1, row] + bonus >= least:
                break
            for right in range(2):
                for column in range(centre + right, canvas.columns if right else -1, 2 * right - 1):
                    cost, x, y = along[0, column] + along[1, row], (column + 0.5) * gw, (row + 0.5) * gh
                    if cost + bonus >= least:
                        break
                    cost += weight * nearby[row, column]
                    if cost < least and not collides(
                        canvas, macros.keepouts, macros.outline, position, buckets, node, x, y
                    ):
                        least, position[node, 0], position[node, 1] = cost, x, y
    return least < np.inf


@kernel
def _lowest(values: Floats) -> int:
    lowest = 0
    for index in range(len(values)):
        lowest = index if values[index] < values[lowest] else lowest
    return lowest


@kernel
def _place(
    canvas: Canvas,
    macros: _Macros,
    buckets: Buckets,
    order: Ints,
    standing: int,
    weights: Floats,
    position: Floats,
    nearby: Floats,
    along: Floats,
) -> int:
    gw, gh, outline, most = canvas.width / canvas.columns, canvas.height / canvas.rows, macros.outline, 0.0
    for step in range(len(order)):
        node = order[step]
        if step >= standing:
            for axis in range(2):
                _axis_costs(macros, weights, position, node, axis, gh if axis else gw, (gw + gh) / 2, along)
            weight = weights[node, DENSITY]
            if not _best_cell(
                canvas, macros, buckets, position, node, along, nearby, weight, min(weight * most, 0.0)
            ):
                return step
        file_macro(buckets, position, node)
        x, y, width, height = position[node, 0], position[node, 1], outline[node, 0], outline[node, 1]
        c0, c1 = (
            cell_of(x - width / 2 - 3 * gw, gw, canvas.columns),
            cell_of(x + width / 2 + 3 * gw, gw, canvas.columns),
        )
        for row in range(canvas.rows):
            near = 1 - (abs((row + 0.5) * gh - y) - height / 2) / (3 * gh)
            for column in range(c0, c1 + 1 if near > 0 else 0):
                beside = 1 - (abs((column + 0.5) * gw - x) - width / 2) / (3 * gw)
                nearby[row, column] += min(near, 1.0) * min(max(beside, 0.0), 1.0)
                most = max(most, nearby[row, column])
    return len(order)


@kernel
def _exchange(
    canvas: Canvas,
    macros: _Macros,
    buckets: Buckets,
    movable: Ints,
    weights: Floats,
    guide: Floats,
    position: Floats,
    partners: Ints,
) -> None:
    """Let macros trade cells where that brings them nearer the guide: the last placed land far from it."""
    for turn in range(EXCHANGE_PASSES * len(movable)):
        first = movable[turn % len(movable)]
        x, y, count = guide[first, 0], guide[first, 1], 0
        # One of two that gain by a trade comes nearer to its own guide, so it will find the other there.
        reach = min(
            np.hypot(position[first, 0] - x, position[first, 1] - y), EXCHANGE_TILES * buckets.pitch[0]
        )
        for index in range(gather(buckets, x, y, reach, reach)):
            partners[count] = second = buckets.found[index]
            count += not macros.fixed[second] and _gain(weights, guide, position, first, second) > 0
        for index in range(count):
            second = partners[index]
            for attempt in range(2 if _gain(weights, guide, position, first, second) > 0 else 0):
                trade(position, first, second)
                for node in (first, second):
                    file_macro(buckets, position, node)
                if attempt or not _either_collides(canvas, macros, buckets, position, first, second):
                    break


@kernel
def _gain(weights: Floats, guide: Floats, position: Floats, first: int, second: int) -> float:
    gain = 0.0
    for axis in range(2):
        here, there = position[first, axis], position[second, axis]
        gain += (here - there) * (
            weights[first, DISTANCE] * (here + there - 2 * guide[first, axis])
            - weights[second, DISTANCE] * (here + there - 2 * guide[second, axis])
        )
    return gain


@kernel
def _either_collides(
    canvas: Canvas, macros: _Macros, buckets: Buckets, position: Floats, first: int, second: int
) -> bool:
    for node in (first, second):
        x, y = position[node, 0], position[node, 1]
        if collides(canvas, macros.keepouts, macros.outline, position, buckets, node, x, y):
            return True
    return False
