"""Add wires and macros to maps of routing demand and density, or take them off again.

The whole cost and the polish's small changes both come from these kernels. A map is a stack of lines: rows
for horizontal demand and for density, columns for vertical demand, so both directions share their code.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Canvas, Floats

HORIZONTAL, VERTICAL, DENSITY = 0, 1, 2
_EMPTY = 1 << 20
Spans = NDArray[np.uint32]


class Scratch(NamedTuple):
    """Working arrays that gather a change to the maps before it is kept or dropped."""

    maps: Floats  # (3, line, cell): demand over capacity, and density
    lines: Spans  # (3, 2): the range of each map's lines that may not be zero
    span: Spans  # (3, line, 2): that stretch of each line
    steps: Floats  # (2, line, cell + 1): wires not yet in maps, as the change from each cell to the next
    step_span: Spans


def new_scratch(canvas: Canvas) -> Scratch:
    side, empty = max(canvas.columns, canvas.rows), np.array([_EMPTY, 0], dtype=np.uint32)
    return Scratch(
        maps=np.zeros((3, side, side)),
        lines=np.tile(empty, (3, 1)),
        span=np.tile(empty, (3, side, 1)),
        steps=np.zeros((2, side, side + 1)),
        step_span=np.tile(empty, (2, side, 1)),
    )


@kernel
def cell_of(coordinate: float, pitch: float, count: int) -> int:
    return int(min(max(coordinate / pitch, 0.0), count - 1.0))


@kernel
def _widen(span: Spans, low: int, high: int) -> None:
    span[0], span[1] = min(span[0], low), max(span[1], high)


@kernel
def _touch(scratch: Scratch, layer: int, first: int, last: int, low: int, high: int) -> None:
    """Note that the cells ``low:high`` of the lines ``first:last`` have changed."""
    _widen(scratch.lines[layer], first, last)
    for line in range(first, last):
        _widen(scratch.span[layer, line], low, high)


@kernel
def add_wire(scratch: Scratch, direction: int, line: int, low: int, high: int, weight: float) -> None:
    scratch.steps[direction, line, low] += weight
    scratch.steps[direction, line, high] -= weight
    _widen(scratch.step_span[direction, line], low, high + 1)


@kernel
def lines_of(canvas: Canvas, direction: int) -> tuple[int, int, float]:
    """Return a direction's lines, the cells of each, and the tracks of a cell."""
    if direction == HORIZONTAL:
        return canvas.rows, canvas.columns, canvas.height / canvas.rows * canvas.horizontal_routes
    return canvas.columns, canvas.rows, canvas.width / canvas.columns * canvas.vertical_routes


@kernel
def sharing_lines(canvas: Canvas, line: int, lines: int) -> tuple[int, int]:
    """Return the range of the lines that share the demand of a wire in ``line``."""
    return max(line - canvas.smoothing, 0), min(line + canvas.smoothing + 1, lines)


@kernel
def smooth_wires(scratch: Scratch, canvas: Canvas) -> None:
    """Move the wires added so far into the maps."""
    steps, step_span = scratch.steps, scratch.step_span
    for direction in range(2):
        lines, _, tracks = lines_of(canvas, direction)
        for line in range(lines):
            if step_span[direction, line, 1] == 0:
                continue
            first, last = sharing_lines(canvas, line, lines)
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
                _touch(scratch, direction, first, last, low, high)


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
    _touch(scratch, DENSITY, r0, r1 + 1, c0, c1 + 1)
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
        for column in range(c0, c1 + 1):
            dx = overlap(left, right, column, gw)
            if dx > 0 and dy > 0:
                if not (spare_row and row == r1):
                    scratch.maps[VERTICAL, column, row] += dx * vertical
                if not (spare_column and column == c1):
                    scratch.maps[HORIZONTAL, row, column] += dy * horizontal
    _touch(scratch, HORIZONTAL, r0, r1 + 1, c0, c1 + 1)
    _touch(scratch, VERTICAL, c0, c1 + 1, r0, r1 + 1)


@kernel
def empty_into(scratch: Scratch, total: Floats, keep: bool) -> None:
    """Clear the scratch's maps, first adding them to ``total`` if ``keep``."""
    for layer in range(3):
        for line in range(scratch.lines[layer, 0], scratch.lines[layer, 1]):
            for cell in range(scratch.span[layer, line, 0], scratch.span[layer, line, 1]):
                if keep:
                    total[layer, line, cell] += scratch.maps[layer, line, cell]
                scratch.maps[layer, line, cell] = 0.0
            scratch.span[layer, line, 0], scratch.span[layer, line, 1] = _EMPTY, 0
        scratch.lines[layer, 0], scratch.lines[layer, 1] = _EMPTY, 0
