"""Add nets and macros to maps of routing demand and density, or take them off again.

The whole cost and the polish's small changes both come from these kernels. A map is a stack of lines: rows
for horizontal demand and for density, columns for vertical demand, so both directions share their code.
"""

import math
from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Canvas, Floats, Ints

HORIZONTAL, VERTICAL, DENSITY = 0, 1, 2
_EMPTY = 1 << 20


class Scratch(NamedTuple):
    """Working arrays that gather a change to the maps before it is kept or dropped."""

    maps: Floats  # (3, line, cell): demand over capacity, and density
    span: Ints  # (3, line, 2): the stretch of each line of maps that may not be zero
    steps: Floats  # (2, line, cell + 1): wires not yet in maps, as the change from each cell to the next
    step_span: Ints
    found: Ints  # (cells, 2): the distinct cells of the net at hand
    seen: Ints  # (row, column): 1 for the cells in found


def new_scratch(canvas: Canvas) -> Scratch:
    side = max(canvas.columns, canvas.rows)
    return Scratch(
        maps=np.zeros((3, side, side)),
        span=np.tile([_EMPTY, 0], (3, side, 1)),
        steps=np.zeros((2, side, side + 1)),
        step_span=np.tile([_EMPTY, 0], (2, side, 1)),
        found=np.zeros((side * side + 1, 2), dtype=np.int64),
        seen=np.zeros((side, side), dtype=np.int64),
    )


@kernel
def cell_of(coordinate: float, pitch: float, count: int) -> int:
    return int(min(max(coordinate / pitch, 0.0), count - 1.0))


@kernel
def _widen(span: Ints, layer: int, line: int, low: int, high: int) -> None:
    span[layer, line, 0] = min(span[layer, line, 0], low)
    span[layer, line, 1] = max(span[layer, line, 1], high)


@kernel
def _wire(steps: Floats, span: Ints, direction: int, line: int, start: int, stop: int, weight: float) -> None:
    low, high = min(start, stop), max(start, stop)
    steps[direction, line, low] += weight
    steps[direction, line, high] -= weight
    _widen(span, direction, line, low, high + 1)


@kernel
def add_net(scratch: Scratch, cells: Ints, start: int, stop: int, weight: float) -> None:
    """Route the net whose pins lie in ``cells[start:stop]`` (column, row; the driver first)."""
    steps, span, found = scratch.steps, scratch.step_span, scratch.found
    if stop - start == 2:
        _wire(steps, span, HORIZONTAL, cells[start, 1], cells[start, 0], cells[start + 1, 0], weight)
        _wire(steps, span, VERTICAL, cells[start + 1, 0], cells[start, 1], cells[start + 1, 1], weight)
        return
    count = 0
    for pin in range(start, stop):
        column, row = cells[pin, 0], cells[pin, 1]
        found[count, 0], found[count, 1] = column, row
        count += 1 - scratch.seen[row, column]
        scratch.seen[row, column] = 1
    for index in range(count):
        scratch.seen[found[index, 1], found[index, 0]] = 0
    if count == 3:
        _add_three(steps, span, found, weight)
        return
    for index in range(1, count):
        _wire(steps, span, HORIZONTAL, found[0, 1], found[0, 0], found[index, 0], weight)
        _wire(steps, span, VERTICAL, found[index, 0], found[0, 1], found[index, 1], weight)


@kernel
def _sorted_pairs(found: Ints, by: int) -> tuple[int, int, int, int, int, int]:
    """Sort three cells by the coordinate ``by``, then the other; return each as (that one, the other)."""
    first = found[0, by] << 8 | found[0, 1 - by]
    second = found[1, by] << 8 | found[1, 1 - by]
    third = found[2, by] << 8 | found[2, 1 - by]
    low, high = min(first, second, third), max(first, second, third)
    middle = first + second + third - low - high
    return low >> 8, low & 255, middle >> 8, middle & 255, high >> 8, high & 255


@kernel
def _add_three(steps: Floats, span: Ints, found: Ints, weight: float) -> None:
    c1, r1, c2, r2, c3, r3 = _sorted_pairs(found, 0)
    if (c1 < c2 < c3 and min(r1, r3) < r2 < max(r1, r3)) or r2 == r3 or (c1 < c2 == c3 and r1 < r2):
        _wire(steps, span, HORIZONTAL, r1, c1, c2, weight)
        _wire(steps, span, VERTICAL, c2, r1, r2, weight)
        _wire(steps, span, HORIZONTAL, r2, c2, c3, weight)
        _wire(steps, span, VERTICAL, c3, r2, r3, weight)
    else:
        left, right = c1, c3
        r1, c1, r2, c2, r3, c3 = _sorted_pairs(found, 1)
        _wire(steps, span, HORIZONTAL, r2, left, right, weight)
        _wire(steps, span, VERTICAL, c1, r1, r2, weight)
        _wire(steps, span, VERTICAL, c3, r2, r3, weight)


@kernel
def smooth_wires(scratch: Scratch, canvas: Canvas) -> None:
    """Move the wires routed so far into the maps, each shared among the lines near its own."""
    steps, step_span = scratch.steps, scratch.step_span
    for direction in range(2):
        if direction == HORIZONTAL:
            lines, tracks = canvas.rows, canvas.height / canvas.rows * canvas.horizontal_routes
        else:
            lines, tracks = canvas.columns, canvas.width / canvas.columns * canvas.vertical_routes
        for line in range(lines):
            if step_span[direction, line, 1] == 0:
                continue
            first, last = max(line - canvas.smoothing, 0), min(line + canvas.smoothing + 1, lines)
            share = 1 / ((last - first) * tracks)
            wires, low, high = 0.0, _EMPTY, 0
            for cell in range(step_span[direction, line, 0], step_span[direction, line, 1]):
                wires += steps[direction, line, cell]
                steps[direction, line, cell] = 0.0
                if abs(wires) > 1e-9:
                    low, high = min(low, cell), cell + 1
                    for near in range(first, last):
                        scratch.maps[direction, near, cell] += wires * share
            step_span[direction, line, 0], step_span[direction, line, 1] = _EMPTY, 0
            if high:
                for near in range(first, last):
                    _widen(scratch.span, direction, near, low, high)


@kernel
def overlap(low: float, high: float, cell: int, pitch: float) -> float:
    """Return the length that ``low..high`` shares with a cell along one axis."""
    return max(min(high, (cell + 1) * pitch) - max(low, cell * pitch), 0.0)


@kernel
def add_macro(
    scratch: Scratch, canvas: Canvas, x: float, y: float, width: float, height: float, hard: bool, sign: float
) -> None:
    """Add (``sign`` 1) or remove (-1) a macro's area and, if it is hard, the tracks that it blocks."""
    gw, gh = canvas.width / canvas.columns, canvas.height / canvas.rows
    left, right, bottom, top = x - width / 2, x + width / 2, y - height / 2, y + height / 2
    c0, c1 = cell_of(left, gw, canvas.columns), cell_of(right, gw, canvas.columns)
    r0, r1 = cell_of(bottom, gh, canvas.rows), cell_of(top, gh, canvas.rows)
    for row in range(r0, r1 + 1):
        share = sign * overlap(bottom, top, row, gh) / (gw * gh)
        for column in range(c0, c1 + 1):
            scratch.maps[DENSITY, row, column] += share * overlap(left, right, column, gw)
        _widen(scratch.span, DENSITY, row, c0, c1 + 1)
    if not hard:
        return
    # The reference evaluator spares the last row and column, unless the macro fills whole cells.
    least_dx = min(overlap(left, right, c0, gw), overlap(left, right, c1, gw))
    least_dy = min(overlap(bottom, top, r0, gh), overlap(bottom, top, r1, gh))
    spare_row = r1 > r0 and math.fabs((least_dy if least_dx > 0 else 0.0) - gh) > 1e-5
    spare_column = c1 > c0 and math.fabs((least_dx if least_dy > 0 else 0.0) - gw) > 1e-5
    vertical = sign * canvas.vertical_macro_routes / (gw * canvas.vertical_routes)
    horizontal = sign * canvas.horizontal_macro_routes / (gh * canvas.horizontal_routes)
    for row in range(r0, r1 + 1):
        dy = overlap(bottom, top, row, gh)
        _widen(scratch.span, HORIZONTAL, row, c0, c1 + 1)
        for column in range(c0, c1 + 1):
            dx = overlap(left, right, column, gw)
            if dx > 0 and dy > 0:
                if not (spare_row and row == r1):
                    scratch.maps[VERTICAL, column, row] += dx * vertical
                if not (spare_column and column == c1):
                    scratch.maps[HORIZONTAL, row, column] += dy * horizontal
    for column in range(c0, c1 + 1):
        _widen(scratch.span, VERTICAL, column, r0, r1 + 1)


@kernel
def empty_into(scratch: Scratch, total: Floats, keep: bool) -> None:
    """Clear the scratch's maps, first adding them to ``total`` if ``keep``."""
    for layer in range(3):
        for line in range(scratch.span.shape[1]):
            for cell in range(scratch.span[layer, line, 0], scratch.span[layer, line, 1]):
                if keep:
                    total[layer, line, cell] += scratch.maps[layer, line, cell]
                scratch.maps[layer, line, cell] = 0.0
            scratch.span[layer, line, 0], scratch.span[layer, line, 1] = _EMPTY, 0
