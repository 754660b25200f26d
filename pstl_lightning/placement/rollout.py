"""Put the hard macros on the grid one by one, each in the allowed cell that its weighted maps favour.

The result is an episode of the environment: its cells are allowed in any order of placing. All maps but
density are the sum of a term per column and a term per row, so a step costs little more than a look at
each cell.
"""

from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Ints, Keepouts
from pstl_lightning.placement.legality import collides, mark_allowed

# In grid cells: the squared distance to where the guide has the macro, the mean length of its wires, how
# many hard macros stand nearby, and the distance to the lower left corner.
DISTANCE, WIRELENGTH, DENSITY, CORNER = range(4)
EXCHANGE_PASSES = 6


class _Macros(NamedTuple):
    """Node ``k`` has the links ``start[k]:start[k + 1]``, whose weights sum to 1."""

    keepouts: Keepouts
    outline: Floats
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
        self._macros = _Macros(design.keepouts, netlist.outline, *wires)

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
            position = guide.copy()
            scratch = np.zeros(grid, dtype=bool), np.zeros(grid), np.zeros((2, max(grid)))
            done = _place(canvas, self._macros, order, self.standing, choosing, position, *scratch)
            if done == len(order):
                _exchange(canvas, self._macros, order, self.standing, maps, guide, position)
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
def _place(
    canvas: Canvas,
    macros: _Macros,
    order: Ints,
    standing: int,
    weights: Floats,
    position: Floats,
    allowed: Bools,
    nearby: Floats,
    along: Floats,
) -> int:
    gw, gh, outline = canvas.width / canvas.columns, canvas.height / canvas.rows, macros.outline
    for step in range(len(order)):
        node = order[step]
        if step >= standing:
            mark_allowed(canvas, macros.keepouts, outline, position, order, step, allowed)
            for axis in range(2):
                _axis_costs(macros, weights, position, node, axis, gh if axis else gw, (gw + gh) / 2, along)
            least = np.inf
            for row in range(canvas.rows):
                for column in range(canvas.columns):
                    cost = along[0, column] + along[1, row] + weights[node, DENSITY] * nearby[row, column]
                    if cost < least and allowed[row, column]:
                        least = cost
                        position[node, 0], position[node, 1] = (column + 0.5) * gw, (row + 0.5) * gh
            if least == np.inf:
                return step
        for row in range(canvas.rows):
            near = 1 - (abs((row + 0.5) * gh - position[node, 1]) - outline[node, 1] / 2) / (3 * gh)
            for column in range(canvas.columns if near > 0 else 0):
                beside = 1 - (abs((column + 0.5) * gw - position[node, 0]) - outline[node, 0] / 2) / (3 * gw)
                nearby[row, column] += min(near, 1.0) * min(max(beside, 0.0), 1.0)
    return len(order)


@kernel
def _exchange(
    canvas: Canvas,
    macros: _Macros,
    order: Ints,
    standing: int,
    weights: Floats,
    guide: Floats,
    position: Floats,
) -> None:
    """Let macros trade cells where that brings them nearer the guide: the last placed land far from it."""
    for _ in range(EXCHANGE_PASSES):
        for step in range(standing, len(order)):
            first = order[step]
            for later in range(step + 1, len(order)):
                second, gain = order[later], 0.0
                for axis in range(2):
                    here, there = position[first, axis], position[second, axis]
                    gain += (here - there) * (
                        weights[first, DISTANCE] * (here + there - 2 * guide[first, axis])
                        - weights[second, DISTANCE] * (here + there - 2 * guide[second, axis])
                    )
                if gain > 0:
                    trade(position, first, second)
                    for node in (first, second):
                        if collides(canvas, macros.keepouts, macros.outline, position, order, node):
                            trade(position, first, second)
                            break


@kernel
def trade(position: Floats, first: int, second: int) -> None:
    for axis in range(2):
        position[first, axis], position[second, axis] = position[second, axis], position[first, axis]
