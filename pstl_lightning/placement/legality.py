"""Where macros may lie."""

import numpy as np

from pstl_lightning.placement.buckets import Buckets, gather
from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Ints, Keepouts, Kind

# Edges that meet to within this share of the canvas touch; they do not overlap.
TOUCHING = 1e-12


def verdict(design: Design, position: Floats) -> dict[str, bool | str]:
    """Return ``legal``, and if not a ``reason``, for a position of each node as read, before clustering."""
    reason = _fault(design, position)
    return {"legal": False, "reason": reason} if reason else {"legal": True}


def _fault(design: Design, position: Floats) -> str | None:
    """A soft macro has no fixed shape and a cell is placed only roughly, so just their centres count."""
    netlist, extent, (halo, blockages) = design.original, design.canvas.extent, design.keepouts
    # Files from other tools round their positions, so touching macros get more room here than in the mask.
    half = netlist.outline * netlist.hard[:, None] / 2 - 1e-9 * extent
    placed, names = netlist.kind != Kind.PORT, netlist.names
    outside = placed & (np.abs(position - extent / 2) + half > extent / 2).any(axis=1)
    if outside.any():
        return f"{names[outside.argmax()]!r} is not wholly on the canvas"
    for box in blockages:
        inside = ((position + half > box[:2]) & (position - half < box[2:4])).all(axis=1)
        if (inside := inside & (placed if box[4] == 1 else netlist.hard)).any():
            corners = "({:g}, {:g}) to ({:g}, {:g})".format(*box)
            return f"{names[inside.argmax()]!r} lies on the blockage from {corners}"
    hard = np.flatnonzero(netlist.hard)
    hard = hard[np.argsort((position - half)[hard, 0], kind="stable")]
    ends = np.searchsorted((position - half)[hard, 0], (position + half)[hard, 0] + halo, side="right")
    for place, node in enumerate(hard):
        later = hard[place + 1 : ends[place]]
        gaps = (np.abs(position[later] - position[node]) - half[later] - half[node]).max(axis=1)
        if (gaps < halo).any():
            how = "overlaps" if gaps.min() < 0 else f"is within the halo of {halo:g} around"
            first, second = sorted((node, later[gaps.argmin()]))
            return f"{names[first]!r} {how} {names[second]!r}"
    return None


def off_blockages(design: Design, position: Floats) -> Floats:
    """Return ``position`` with each movable soft macro whose centre is barred at the nearest free point."""
    netlist, (low, high) = design.netlist, design.bounds
    boxes = design.keepouts.blockages[design.keepouts.blockages[:, 4] == 1, :4]

    def barred(points: Floats) -> Bools:
        within = (points[:, None] > boxes[:, :2]) & (points[:, None] < boxes[:, 2:])
        return np.asarray(np.any(np.all(within, axis=2), axis=1))

    position = position.copy()
    for node in np.flatnonzero(barred(position) & ~netlist.hard & ~netlist.fixed):
        # Clear of the edge, or the seam between two blockages would pass for free.
        beside = (
            boxes + np.outer([-1, 1], netlist.outline[node] / 2 + TOUCHING * design.canvas.extent).ravel()
        )
        stops = [np.append(beside[:, axis::2], position[node, axis]) for axis in range(2)]
        points = np.stack(np.meshgrid(*stops), axis=-1).reshape(-1, 2).clip(low[node], high[node])
        if len(points := points[~barred(points)]):
            position[node] = points[np.abs(points - position[node]).sum(axis=1).argmin()]
    return position


@kernel
def _cells_between(low: float, high: float, pitch: float, count: int) -> tuple[int, int]:
    """Return the range of the cells whose centres lie between ``low`` and ``high``."""
    first, last = np.ceil(low / pitch - 0.5), np.floor(high / pitch + 0.5)
    return int(min(max(first, 0.0), count)), int(min(max(last, 0.0), count))


@kernel
def _bar(canvas: Canvas, left: float, bottom: float, right: float, top: float, allowed: Bools) -> None:
    c0, c1 = _cells_between(left, right, canvas.width / canvas.columns, canvas.columns)
    r0, r1 = _cells_between(bottom, top, canvas.height / canvas.rows, canvas.rows)
    for row in range(r0, r1):
        for column in range(c0, c1):
            allowed[row, column] = False


@kernel
def mark_allowed(
    canvas: Canvas,
    keepouts: Keepouts,
    outline: Floats,
    position: Floats,
    order: Ints,
    step: int,
    allowed: Bools,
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
    boxes = keepouts.blockages
    for box in range(len(boxes)):
        left, right = boxes[box, 0] - half_width, boxes[box, 2] + half_width
        _bar(canvas, left, boxes[box, 1] - half_height, right, boxes[box, 3] + half_height, allowed)
    for earlier in range(step):
        other = order[earlier]
        x, dx = position[other, 0], outline[other, 0] / 2 + half_width + keepouts.halo
        y, dy = position[other, 1], outline[other, 1] / 2 + half_height + keepouts.halo
        _bar(canvas, x - dx, y - dy, x + dx, y + dy, allowed)


@kernel
def on_blockage(
    keepouts: Keepouts, x: float, y: float, half_width: float, half_height: float, least_rate: float
) -> bool:
    boxes = keepouts.blockages
    for box in range(len(boxes)):
        across = boxes[box, 0] - half_width < x < boxes[box, 2] + half_width
        up = boxes[box, 1] - half_height < y < boxes[box, 3] + half_height
        if across and up and boxes[box, 4] >= least_rate:
            return True
    return False


@kernel
def collides(
    canvas: Canvas,
    keepouts: Keepouts,
    outline: Floats,
    position: Floats,
    buckets: Buckets,
    node: int,
    x: float,
    y: float,
) -> bool:
    """Say whether at ``x, y`` a hard macro is off the canvas, on a blockage or too near a filed one."""
    half_width = outline[node, 0] / 2 - TOUCHING * canvas.width
    half_height = outline[node, 1] / 2 - TOUCHING * canvas.height
    if not (half_width <= x <= canvas.width - half_width and half_height <= y <= canvas.height - half_height):
        return True
    across, up = half_width + keepouts.halo, half_height + keepouts.halo
    for index in range(gather(buckets, x, y, across + buckets.pitch[0] / 2, up + buckets.pitch[1] / 2)):
        other = buckets.found[index]
        beside = abs(position[other, 0] - x) >= outline[other, 0] / 2 + across
        above = abs(position[other, 1] - y) >= outline[other, 1] / 2 + up
        if not (beside | above) and other != node:
            return True
    return on_blockage(keepouts, x, y, half_width, half_height, 0.0)
