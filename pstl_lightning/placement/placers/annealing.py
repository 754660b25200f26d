"""Polish a legal placement by simulated annealing on the proxy cost. Hard macros may leave the grid."""

import numpy as np
from scipy.spatial import KDTree

from pstl_lightning.messages import tracked
from pstl_lightning.placement.cost.incremental import Circuit, Hinge, Moves, State, try_moves
from pstl_lightning.placement.cost.maps import new_scratch
from pstl_lightning.placement.cost.proxy import (
    CONGESTION_WEIGHT,
    DENSITY_WEIGHT,
    Survey,
    cost_of,
    survey,
    wirelength_scale,
    worst,
)
from pstl_lightning.placement.design import Design, Floats, Ints

SWEEPS_PER_ROUND = 4
NEIGHBOURS = 12
TRADES = 0.15
SHORTEST, LONGEST = 0.1, 2.5  # shifts, in grid cells
# In units of the cost per movable macro: the first and last temperature, and what routing may win back.
TEMPERATURE = (0.2, 0.003)
HOPE = 0.4
# Of the worst cells' level, first and last: cells just below it cost a little too, which guides the moves.
ROUNDING = (0.15, 0.02)


def polish(design: Design, position: Floats, sweeps: int, seed: int) -> Floats:
    """Return a legal placement that costs no more than ``position``, after ``sweeps`` tries per macro."""
    movable = np.flatnonzero(~design.netlist.fixed)
    rounds = -(-sweeps // SWEEPS_PER_ROUND) if len(movable) else 0
    random, circuit, scratch = np.random.default_rng(seed), _circuit(design), new_scratch(design.canvas)
    found = survey(design, position)
    nets = len(found.lengths)
    state = State(
        position.copy(),
        found.maps,
        found.cells,
        found.lengths,
        trial_cells=found.cells.copy(),
        trial_lengths=np.zeros(nets),
        touched=np.zeros(nets, dtype=np.int64),
        mark=np.zeros(nets, dtype=np.int64),
        before=np.zeros((2, 2)),
    )
    best, least = position, cost_of(design, found).proxy
    share = least / max(len(movable), 1)
    temperatures, roundings = np.geomspace(*TEMPERATURE, rounds) * share, np.geomspace(*ROUNDING, rounds)
    for temperature, rounding in tracked(zip(temperatures, roundings, strict=True), "Polishing", rounds):
        moves = _draw_moves(design, state.position, movable, temperature, random)
        try_moves(circuit, state, scratch, _hinge(found, rounding), moves, HOPE * share)
        # The moves keep the arrays of found up to date.
        if (cost := cost_of(design, found).proxy) < least:
            best, least = state.position.copy(), cost
    return best


def _circuit(design: Design) -> Circuit:
    netlist = design.netlist
    nets = netlist.turned_nets
    pins = np.argsort(nets.node, kind="stable")
    start = np.searchsorted(nets.node[pins], np.arange(len(netlist.names) + 1))
    price = nets.weight * wirelength_scale(design)
    macros = netlist.outline, netlist.hard, np.flatnonzero(netlist.hard)
    wires = nets, price, nets.net_of_pin, start, pins
    return Circuit(design.canvas, design.keepouts, *wires, *macros, *design.bounds)


def _hinge(found: Survey, rounding: float) -> Hinge:
    congested, dense = worst(found.congestion, 20), worst(found.density, 10)
    level = np.array([congested[0], congested[0], dense[0]])
    price = [CONGESTION_WEIGHT / len(congested)] * 2 + [DENSITY_WEIGHT * 0.5 / len(dense)]
    return Hinge(level, rounding * np.maximum(level, 0.01), np.array(price))


def _draw_moves(
    design: Design, position: Floats, movable: Ints, temperature: float, random: np.random.Generator
) -> Moves:
    """Draw shifts of every scale, some along one axis only, and trades with a near macro of the same kind."""
    count = SWEEPS_PER_ROUND * len(movable)
    first, second = random.choice(movable, count), np.full(count, -1)
    trading = random.random(count) < TRADES
    for hard in (True, False):
        peers = movable[design.netlist.hard[movable] == hard]
        if len(peers) > 1:
            chosen = trading & (design.netlist.hard[first] == hard)
            near = KDTree(position[peers]).query(position[peers], min(NEIGHBOURS + 1, len(peers)))[1]
            rank = random.integers(1, near.shape[1], chosen.sum())
            second[chosen] = peers[near[np.searchsorted(peers, first[chosen]), rank]]
    reach = SHORTEST * (LONGEST / SHORTEST) ** random.random((count, 1)) * (second < 0)[:, None]
    axes = np.array([(1, 0), (0, 1), (1, 1)])[random.integers(3, size=count)]
    shift = random.standard_normal((count, 2)) * reach * axes * design.canvas.pitch
    second[second == first] = -1
    return Moves(np.stack([first, second], axis=1), shift, random.exponential(temperature, count))
