"""The straight wires into which the reference evaluator turns each net."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import HORIZONTAL, VERTICAL, Scratch, add_wire, cell_of
from pstl_lightning.placement.design import Canvas, Floats, Nets

Cells = NDArray[np.uint16]
"""A cell is ``column << 8 | row``."""
Bytes = NDArray[np.uint8]
# An unsigned index spares the test for a negative one, which shows in these short loops.
_index = np.uint32


class Routes(NamedTuple):
    """Each net has room for two routes: the one that it has, and one on trial."""

    points: Floats  # (pins, 2)
    cells: Cells  # per pin
    wires: Bytes  # (2, 2 * pins, 4): direction, line, first and last cell. A net's start at twice its pins'.
    sizes: NDArray[np.int32]  # (2, nets): the wires of each route
    current: Bytes  # per net: which of the two it has
    found: Cells  # the distinct cells of the net at hand
    seen: Bytes  # per cell: 1 for those in found


def new_routes(nets: Nets) -> Routes:
    pins = len(nets.node)
    return Routes(
        points=np.empty((pins, 2)),
        cells=np.zeros(pins, dtype=np.uint16),
        wires=np.empty((2, 2 * pins, 4), dtype=np.uint8),
        sizes=np.zeros((2, len(nets.weight)), dtype=np.int32),
        current=np.zeros(len(nets.weight), dtype=np.uint8),
        found=np.empty(pins + 1, dtype=np.uint16),
        seen=np.zeros(1 << 15, dtype=np.uint8),
    )


@kernel
def locate_pin(routes: Routes, canvas: Canvas, nets: Nets, pin: int, x: float, y: float) -> bool:
    """Put a pin on its node, whose centre is at ``x, y``. Tell whether that is in another cell."""
    x, y, before = x + nets.offset[pin, 0], y + nets.offset[pin, 1], routes.cells[pin]
    column = cell_of(x, canvas.width / canvas.columns, canvas.columns)
    routes.points[pin, 0], routes.points[pin, 1] = x, y
    routes.cells[pin] = column << 8 | cell_of(y, canvas.height / canvas.rows, canvas.rows)
    return bool(routes.cells[pin] != before)


@kernel
def net_length(routes: Routes, nets: Nets, net: int) -> float:
    left = bottom = np.inf
    right = top = -np.inf
    for pin in range(nets.start[net], nets.start[net + 1]):
        x, y = routes.points[_index(pin), 0], routes.points[_index(pin), 1]
        left, right, bottom, top = min(left, x), max(right, x), min(bottom, y), max(top, y)
    return right - left + top - bottom


@kernel
def _put(wires: Bytes, at: int, direction: int, line: int, start: int, stop: int) -> None:
    wire = _index(at)
    wires[wire, 0], wires[wire, 1] = direction, line
    wires[wire, 2], wires[wire, 3] = min(start, stop), max(start, stop)


@kernel
def route(routes: Routes, nets: Nets, net: int, which: int) -> None:
    """Work out one of a net's two routes from its pins' cells. The driver's is the first."""
    start, stop, wires, found = nets.start[net], nets.start[net + 1], routes.wires[which], routes.found
    count = 0
    for pin in range(start, stop):
        found[_index(count)] = cell = routes.cells[_index(pin)]
        count += 1 - routes.seen[cell]
        routes.seen[cell] = 1
    for pin in range(start, stop):
        routes.seen[routes.cells[_index(pin)]] = 0
    routes.sizes[which, net] = 2 * count - 2
    if count == 3:
        _route_three(wires, 2 * start, found)
        return
    for index in range(1, count):
        driver, sink, at = int(found[0]), int(found[_index(index)]), 2 * (start + index - 1)
        _put(wires, at, HORIZONTAL, driver & 255, driver >> 8, sink >> 8)
        _put(wires, at + 1, VERTICAL, sink >> 8, driver & 255, sink & 255)


@kernel
def _in_order(first: int, second: int, third: int) -> tuple[int, int, int, int, int, int]:
    """Sort three cells, and return the high and the low byte of each."""
    low, high = min(first, second, third), max(first, second, third)
    middle = first + second + third - low - high
    return low >> 8, low & 255, middle >> 8, middle & 255, high >> 8, high & 255


@kernel
def _by_row(cell: int) -> int:
    return (cell & 255) << 8 | cell >> 8


@kernel
def _route_three(wires: Bytes, at: int, found: Cells) -> None:
    first, second, third = found[0] & 0xFFFF, found[1] & 0xFFFF, found[2] & 0xFFFF
    c1, r1, c2, r2, c3, r3 = _in_order(first, second, third)
    between = (c1 < c2) & (c2 < c3) & (min(r1, r3) < r2) & (r2 < max(r1, r3))
    if between | (r2 == r3) | ((c1 < c2) & (c2 == c3) & (r1 < r2)):
        _put(wires, at, HORIZONTAL, r1, c1, c2)
        _put(wires, at + 1, VERTICAL, c2, r1, r2)
        _put(wires, at + 2, HORIZONTAL, r2, c2, c3)
    else:
        left, right = c1, c3
        r1, c1, r2, c2, r3, c3 = _in_order(_by_row(first), _by_row(second), _by_row(third))
        _put(wires, at, HORIZONTAL, r2, left, c2)
        _put(wires, at + 1, VERTICAL, c1, r1, r2)
        _put(wires, at + 2, HORIZONTAL, r2, c2, right)
    _put(wires, at + 3, VERTICAL, c3, r2, r3)


@kernel
def add_route(scratch: Scratch, routes: Routes, nets: Nets, net: int, which: int, sign: float) -> None:
    """Add (``sign`` 1) or remove (-1) the demand of one of a net's routes."""
    wires, weight, start = routes.wires[which], sign * max(nets.weight[net], 1.0), 2 * nets.start[net]
    for at in range(start, start + routes.sizes[which, net]):
        wire = _index(at)
        add_wire(scratch, wires[wire, 0], wires[wire, 1], wires[wire, 2], wires[wire, 3], weight)


@kernel
def toll(tolls: Floats, routes: Routes, nets: Nets, net: int, which: int) -> float:
    """Return what a route pays. ``tolls`` (direction, line, cell) is from the edge to that cell."""
    wires, total, start = routes.wires[which], 0.0, 2 * nets.start[net]
    for at in range(start, start + routes.sizes[which, net]):
        wire = _index(at)
        direction, line = wires[wire, 0], wires[wire, 1]
        total += tolls[direction, line, wires[wire, 3]] - tolls[direction, line, wires[wire, 2]]
    return float(total * max(nets.weight[net], 1.0))
