"""Where macros may lie."""

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Ints, Kind

# Edges that meet to within this share of the canvas touch; they do not overlap.
TOUCHING = 1e-12


def illegal_because(design: Design, position: Floats) -> str | None:
    """Name a macro that is off the canvas, or two hard ones that overlap. A legal placement gives None."""
    netlist, extent = design.netlist, design.canvas.extent
    # Files from other tools round their positions, so touching macros get more room here than in the mask.
    half = netlist.outline / 2 - 1e-9 * extent
    outside = (netlist.kind != Kind.PORT) & (np.abs(position - extent / 2) + half > extent / 2).any(axis=1)
    if outside.any():
        return f"{netlist.names[outside.argmax()]!r} is not wholly on the canvas"
    hard = np.flatnonzero(netlist.hard)
    for place, node in enumerate(hard):
        later = hard[place + 1 :]
        if (hit := (np.abs(position[later] - position[node]) < half[later] + half[node]).all(axis=1)).any():
            return f"{netlist.names[node]!r} overlaps {netlist.names[later[hit.argmax()]]!r}"
    return None


@kernel
def _cells_between(low: float, high: float, pitch: float, count: int) -> tuple[int, int]:
    """Return the range of the cells whose centres lie between ``low`` and ``high``."""
    first, last = np.ceil(low / pitch - 0.5), np.floor(high / pitch + 0.5)
    return int(min(max(first, 0.0), count)), int(min(max(last, 0.0), count))


@kernel
def mark_allowed(
    canvas: Canvas, outline: Floats, position: Floats, order: Ints, step: int, allowed: Bools
) -> None:
    """Mark the cells (row, column) on whose centre macro ``order[step]`` fits beside the earlier ones."""
    gw, gh = canvas.width / canvas.columns, canvas.height / canvas.rows
    half_width = outline[order[step], 0] / 2 - TOUCHING * canvas.width
    half_height = outline[order[step], 1] / 2 - TOUCHING * canvas.height
    c0, c1 = _cells_between(half_width, canvas.width - half_width, gw, canvas.columns)
    r0, r1 = _cells_between(half_height, canvas.height - half_height, gh, canvas.rows)
    for row in range(canvas.rows):
        for column in range(canvas.columns):
            allowed[row, column] = (r0 <= row < r1) & (c0 <= column < c1)
    for earlier in range(step):
        other = order[earlier]
        dx, dy = outline[other, 0] / 2 + half_width, outline[other, 1] / 2 + half_height
        c0, c1 = _cells_between(position[other, 0] - dx, position[other, 0] + dx, gw, canvas.columns)
        r0, r1 = _cells_between(position[other, 1] - dy, position[other, 1] + dy, gh, canvas.rows)
        for row in range(r0, r1):
            for column in range(c0, c1):
                allowed[row, column] = False


@kernel
def collides(canvas: Canvas, outline: Floats, position: Floats, hard: Ints, node: int) -> bool:
    """Say whether ``node`` is off the canvas or overlaps another of the ``hard`` macros."""
    x, half_width = position[node, 0], outline[node, 0] / 2 - TOUCHING * canvas.width
    y, half_height = position[node, 1], outline[node, 1] / 2 - TOUCHING * canvas.height
    if not (half_width <= x <= canvas.width - half_width and half_height <= y <= canvas.height - half_height):
        return True
    for index in range(len(hard)):
        other = hard[index]
        beside = abs(position[other, 0] - x) >= outline[other, 0] / 2 + half_width
        above = abs(position[other, 1] - y) >= outline[other, 1] / 2 + half_height
        if not (beside | above) and other != node:
            return True
    return False
