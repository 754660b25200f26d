"""The thesis's placer of soft macros, after TILOS's reconstruction of Circuit Training's closed one."""

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.design import Design, Floats, Ints, Links

PHASES = ((100.0, 0.0), (1e-3, 1e6), (1e-5, 1e7))  # attraction, repulsion
STEPS = 100


def force_directed(design: Design, position: Floats) -> Floats:
    """Return ``position`` with the soft macros placed from the centre of the canvas, as squares."""
    netlist, extent = design.netlist, design.canvas.extent
    soft = np.flatnonzero(~netlist.fixed & ~netlist.hard)
    macros = np.flatnonzero(netlist.area > 0)
    half = np.where(netlist.hard[:, None], netlist.outline, np.sqrt(netlist.area)[:, None]) / 2
    limit = float(extent.max()) / 100
    position = position.copy()
    position[soft] = extent / 2
    for attraction, repulsion in PHASES if len(soft) else ():
        for _ in range(STEPS):
            force = np.zeros_like(position)
            _attract(netlist.links, position, attraction, force)
            if repulsion:
                by_left_edge = macros[np.argsort((position - half)[macros, 0], kind="stable")]
                _repel(by_left_edge, half, position, repulsion * limit, force)
            largest = np.abs(force[soft]).max(axis=0)
            moved = position[soft] + force[soft] * limit / np.where(largest > 0, largest, 1)
            inside = (moved > half[soft]) & (moved < extent - half[soft])
            position[soft] = np.where(inside, moved, position[soft])
    # The cost takes a soft macro in its own shape, which may reach further than the square.
    position[soft] = design.onto_canvas(position)[soft]
    return position


@kernel
def _attract(links: Links, position: Floats, strength: float, force: Floats) -> None:
    for link in range(len(links.weight)):
        first, second = links.ends[link, 0], links.ends[link, 1]
        for axis in range(2):
            stretch = position[first, axis] - position[second, axis] + links.offset[link, axis]
            force[first, axis] -= strength * links.weight[link] * stretch
            force[second, axis] += strength * links.weight[link] * stretch


@kernel
def _repel(by_left_edge: Ints, half: Floats, position: Floats, strength: float, force: Floats) -> None:
    for place in range(len(by_left_edge)):
        first = by_left_edge[place]
        for later in range(place + 1, len(by_left_edge)):
            second = by_left_edge[later]
            dx, dy = position[second, 0] - position[first, 0], position[second, 1] - position[first, 1]
            if dx >= half[first, 0] + half[second, 0]:
                break
            if abs(dy) < half[first, 1] + half[second, 1]:
                if dx == 0 and dy == 0:
                    dx = dy = 1.0
                scale = strength / (dx * dx + dy * dy) ** 0.5
                force[first, 0] -= scale * dx
                force[first, 1] -= scale * dy
                force[second, 0] += scale * dx
                force[second, 1] += scale * dy
