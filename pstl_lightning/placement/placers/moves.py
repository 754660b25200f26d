"""The moves that the polish tries: shifts, trades with a neighbour, and jumps to a connected node."""

import numpy as np
from scipy.spatial import KDTree

from pstl_lightning.placement.cost.incremental import Moves
from pstl_lightning.placement.design import Design, Floats

TRADES, JUMPS = 0.18, 0.4  # shares of the moves. Only soft macros jump.
NEIGHBOURS, ROUNDS_PER_LOOKUP = 20, 8
SHORTEST, LONGEST, SCATTER = 0.2, 2.2, 0.3  # in grid cells: shifts, and how near a jump lands
HARD_SHIFT = 0.7
# A macro of more than the mean area, up to LARGE cells, moves more often by this power of its area.
LARGE, OFTEN = 4.0, 0.8


class MoveDrawer:
    """Draws the moves of one polish, a round at a time."""

    def __init__(self, design: Design, heat: float, seed: int) -> None:
        netlist, pitch = design.netlist, design.canvas.pitch
        self._random, self._hard, self._rounds = np.random.default_rng(seed), netlist.hard, 0
        self._movable = np.flatnonzero(~netlist.fixed)
        size = np.minimum(netlist.area / pitch.prod(), LARGE) + 1e-3
        size = np.maximum(size / size[self._movable].mean(), 1)
        self._heat = size**heat
        self._lots = np.repeat(self._movable, np.round(4 * size[self._movable] ** OFTEN).astype(int))
        self._axes = np.array([(1, 0), (0, 1), (1, 1)]) * pitch
        nodes = np.arange(len(size))
        self._near = np.tile(nodes[:, None], NEIGHBOURS)
        # Each node is linked to itself too, so that none has nowhere to jump.
        ends = np.vstack([netlist.links.ends, netlist.links.ends[:, ::-1], np.stack([nodes, nodes], axis=1)])
        self._linked, self._degree = ends[np.argsort(ends[:, 0], kind="stable"), 1], np.bincount(ends[:, 0])
        self._start = np.cumsum(self._degree) - self._degree

    def draw(self, position: Floats, count: int, temperature: float) -> Moves:
        if self._rounds % ROUNDS_PER_LOOKUP == 0:
            self._find_neighbours(position)
        self._rounds += 1
        random = self._random
        first = self._lots[random.integers(len(self._lots), size=count)]
        (kind, scale), hard = random.random((2, count)), self._hard[first]
        second = np.where(kind < TRADES, self._near[first, random.integers(NEIGHBOURS, size=count)], first)
        second[second == first] = -1
        reach = SHORTEST * np.exp(np.log(LONGEST / SHORTEST) * scale) * np.where(hard, HARD_SHIFT, 1)
        reach[second >= 0] = 0
        jumps = np.flatnonzero((kind > 1 - JUMPS) & ~hard)
        reach[jumps], jumpers = SCATTER, first[jumps]
        axes = self._axes.take(random.integers(len(self._axes), size=count), 0)
        shift = random.standard_normal((count, 2)) * reach[:, None] * axes
        goals = self._linked[self._start[jumpers] + (scale[jumps] * self._degree[jumpers]).astype(int)]
        shift[jumps] += (position.take(goals, 0) - position.take(jumpers, 0)) * (axes.take(jumps, 0) > 0)
        allowance = random.exponential(temperature, count) * self._heat[first]
        return Moves(np.stack([first, second], axis=1), shift, allowance)

    def _find_neighbours(self, position: Floats) -> None:
        for hard in (True, False):
            if len(peers := self._movable[self._hard[self._movable] == hard]) > 1:
                near = KDTree(position[peers]).query(position[peers], min(NEIGHBOURS + 1, len(peers)))[1]
                self._near[peers] = peers[near[:, 1 + np.arange(NEIGHBOURS) % (near.shape[1] - 1)]]
