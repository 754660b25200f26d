"""An analytical placer: wires pull macros together while their areas repel like charges (ePlace).

The wires are the driver-sink pairs, not the nets' half perimeters, since those pairs are what the
congestion cost routes.
"""

from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import cell_of, overlap
from pstl_lightning.placement.design import Bools, Design, Floats, Ints, Kind

LEAST_BINS = 20
MOMENTUM, STEP = 0.9, 0.7
# Above 1, it keeps soft macros off the hard ones, where they would add to a density that is already full.
HARD_CHARGE = 1.6
# How strongly areas repel at each step, against wires that pull with 1 per unit of area.
FULL_STRENGTH = 8.0
START_UP = np.geomspace(0.015, FULL_STRENGTH, 600)
REFINE = np.geomspace(0.3 * FULL_STRENGTH, FULL_STRENGTH, 50)
SETTLE = np.full(40, FULL_STRENGTH)


class Forces(NamedTuple):
    """Factors on each node's charge (nodes,) and on the pull of its wires along x and y (nodes, 2)."""

    charge: Floats
    pull: Floats


class _System(NamedTuple):
    ends: Ints
    offset: Floats
    pull: Floats  # (links, 2)
    stiffness: Floats  # (nodes, 2)
    half: Floats  # (nodes, 2): of the rectangle over which a node's charge is spread
    charge: Floats
    low: Floats
    high: Floats


class Electrostatic:
    """The placer for one design. Inside it, lengths are in bins: grid cells, or equal parts of them."""

    def __init__(self, design: Design) -> None:
        self.design = design
        netlist, canvas = design.netlist, design.canvas
        grid = np.array([canvas.columns, canvas.rows])
        self._bins = grid * -(-LEAST_BINS // grid)
        self._pitch = canvas.extent / self._bins
        area = netlist.area / self._pitch.prod()
        blocked = design.keepouts.filled(self._bins.tolist(), self._pitch)
        self._blocked = HARD_CHARGE * blocked
        # Soft macros are inflated to fill the space that hard ones leave, which spreads them evenly.
        free = max(self._bins.prod() - area[netlist.hard].sum() - blocked.sum(), 1.0)
        fill = np.clip(area[netlist.kind == Kind.SOFT].sum() / free, 0.3, 1.0)
        self._charge = np.where(netlist.hard, area * HARD_CHARGE, area / fill)
        # A wire costs more in the direction that has fewer tracks.
        price = self._pitch / [canvas.horizontal_routes, canvas.vertical_routes]
        links = netlist.links
        self._pull = links.weight[:, None] * price / price.mean() * self._charge.sum()
        self._pull /= 2 * links.weight.sum() or 1
        self._poisson = _Poisson(self._bins, self._pitch)

    def start_up(self, seed: int) -> Floats:
        """Place all movable macros from scratch. Hard ones may still overlap a little."""
        design = self.design
        movable = ~design.netlist.fixed
        scatter = np.random.default_rng(seed).uniform(-0.3, 0.3, (len(movable), 2)) * design.canvas.extent
        return self._relax(design.blank() + scatter * movable[:, None], movable, START_UP)

    def refine(self, position: Floats, forces: Forces) -> Floats:
        """Let all movable macros respond to ``forces``, starting from ``position``."""
        return self._relax(position, ~self.design.netlist.fixed, REFINE, forces)

    def settle(self, position: Floats, forces: Forces | None = None) -> Floats:
        """Place the soft macros, starting from ``position``, around hard macros that stay."""
        netlist = self.design.netlist
        soft = ~netlist.fixed & ~netlist.hard
        return self._relax(position, soft, SETTLE, forces)

    def _relax(
        self, position: Floats, movable: Bools, strengths: Floats, forces: Forces | None = None
    ) -> Floats:
        system, nodes = self._system(forces), np.flatnonzero(movable)
        moving, velocity, gradient = position / self._pitch, np.zeros_like(position), np.zeros_like(position)
        standing = self._blocked.copy()
        _spread(system, moving, np.flatnonzero(~movable & (system.charge > 0)), standing)
        for strength in strengths if len(nodes) else ():
            density = standing.copy()
            _spread(system, moving, nodes, density)
            _step(system, self._poisson.field(density), strength, nodes, moving, velocity, gradient)
        return np.where(movable[:, None], self.design.onto_canvas(moving * self._pitch), position)

    def _system(self, forces: Forces | None) -> _System:
        netlist, links = self.design.netlist, self.design.netlist.links
        charge, pull = self._charge, self._pull
        if forces:
            charge = charge * forces.charge
            pull = pull * (forces.pull.take(links.ends[:, 0], 0) + forces.pull.take(links.ends[:, 1], 0)) / 2
        ends = links.ends.ravel()
        stiffness = [np.bincount(ends, along.repeat(2), len(charge)) for along in pull.T]
        half = np.maximum(netlist.outline / self._pitch, 1) / 2
        low, high = (bound / self._pitch for bound in self.design.bounds)
        offset = links.offset / self._pitch
        return _System(links.ends, offset, pull, np.stack(stiffness, axis=1), half, charge, low, high)


class _Poisson:
    """The field of a density map inside walls, from its cosine transform."""

    def __init__(self, bins: Ints, pitch: Floats) -> None:
        u, v = (np.pi * np.arange(count) / count for count in bins)
        across, up = np.outer(u, np.arange(bins[0]) + 0.5), np.outer(v, np.arange(bins[1]) + 0.5)
        aspect = pitch[0] / pitch[1]
        square = u**2 / aspect + v[:, None] ** 2 * aspect
        square[0, 0] = np.inf
        gain = np.outer(np.where(v > 0, 2, 1), np.where(u > 0, 2, 1)) / (bins.prod() * square)
        self._into = np.cos(up).astype(np.float32), np.cos(across).T.astype(np.float32)
        self._gain = np.stack([gain * u, gain * v[:, None]]).astype(np.float32)
        self._left = np.stack([np.cos(up).T, np.sin(up).T]).astype(np.float32)
        self._right = np.stack([np.sin(across), np.cos(across)]).astype(np.float32)

    def field(self, density: Floats) -> Floats:
        """Return (x or y, row, column)."""
        spectrum = self._into[0] @ density.astype(np.float32) @ self._into[1]
        return np.asarray(self._left @ (spectrum * self._gain) @ self._right, dtype=np.float64)


@kernel
def _box(system: _System, position: Floats, node: int, axis: int, bins: int) -> tuple[float, float, int, int]:
    """Return a node's charged stretch along one axis, kept within the walls, and its range of bins."""
    half = system.half[node, axis]
    centre = min(max(position[node, axis], half), bins - half)
    return (
        centre - half,
        centre + half,
        cell_of(centre - half, 1.0, bins),
        cell_of(centre + half, 1.0, bins) + 1,
    )


@kernel
def _spread(system: _System, position: Floats, nodes: Ints, density: Floats) -> None:
    for index in range(len(nodes)):
        node = nodes[index]
        left, right, c0, c1 = _box(system, position, node, 0, density.shape[1])
        bottom, top, r0, r1 = _box(system, position, node, 1, density.shape[0])
        level = system.charge[node] / ((right - left) * (top - bottom))
        for row in range(r0, r1):
            share = level * overlap(bottom, top, row, 1.0)
            for column in range(c0, c1):
                density[row, column] += share * overlap(left, right, column, 1.0)


@kernel
def _step(
    system: _System,
    field: Floats,
    strength: float,
    nodes: Ints,
    position: Floats,
    velocity: Floats,
    gradient: Floats,
) -> None:
    # A wire pulls like a spring up to 1 / tension bins, and with constant force beyond. Soft springs early
    # on let whole groups of macros pass each other.
    tension = (strength / FULL_STRENGTH) ** 0.4
    for link in range(len(system.ends)):
        # Unsigned indices spare the test for negative ones, in the loop that takes most of the time.
        first, second = np.uint64(system.ends[link, 0]), np.uint64(system.ends[link, 1])
        for axis in range(2):
            stretch = (position[first, axis] - position[second, axis] + system.offset[link, axis]) * tension
            force = system.pull[link, axis] * min(max(stretch, -1.0), 1.0)
            gradient[first, axis] += force
            gradient[second, axis] -= force
    for index in range(len(nodes)):
        node = nodes[index]
        left, right, c0, c1 = _box(system, position, node, 0, field.shape[2])
        bottom, top, r0, r1 = _box(system, position, node, 1, field.shape[1])
        repulsion = strength * system.charge[node]
        level = repulsion / ((right - left) * (top - bottom))
        for row in range(r0, r1):
            share = level * overlap(bottom, top, row, 1.0)
            for column in range(c0, c1):
                part = share * overlap(left, right, column, 1.0)
                gradient[node, 0] -= part * field[0, row, column]
                gradient[node, 1] -= part * field[1, row, column]
        for axis in range(2):
            step = (
                STEP * gradient[node, axis] / (system.stiffness[node, axis] * tension + 2 * repulsion + 1e-12)
            )
            velocity[node, axis] = MOMENTUM * velocity[node, axis] - step
            moved = position[node, axis] + MOMENTUM * velocity[node, axis] - step
            position[node, axis] = min(max(moved, system.low[node, axis]), system.high[node, axis])
            if position[node, axis] != moved:
                velocity[node, axis] = 0.0
            gradient[node, axis] = 0.0
