"""Polish a legal placement by simulated annealing on the proxy cost. Hard macros may leave the grid."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pstl_lightning.messages import tracked
from pstl_lightning.placement.buckets import file_macro, new_buckets
from pstl_lightning.placement.cost.incremental import Circuit, Hinge, State, set_tolls, try_moves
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
from pstl_lightning.placement.design import Design, Floats
from pstl_lightning.placement.placers.moves import MoveDrawer
from pstl_lightning.threads import in_threads

# A round has this many moves per macro, and at least this many in all, so that setting it up costs little.
SWEEPS_PER_ROUND, LEAST_MOVES = 4, 2000
MOVES_PER_REPORT = 500_000


class Schedule(NamedTuple):
    """Each pair is a first and a last value, with a geometric series between them."""

    temperature: tuple[float, float]
    """In units of the cost per movable macro."""
    emphasis: tuple[float, float]
    """On congestion, which is the hardest part to mend late."""
    heat: float
    """A large macro is hotter by this power of its area, or it would freeze long before the small ones."""


# Most designs do best if the given layout survives, but some only find a better one by melting it.
SCHEDULES = Schedule((0.27, 0.003), (1.4, 1.0), 0.7), Schedule((0.6, 0.003), (1.0, 1.0), 0.3)
# Of the worst cells' level: cells just below it cost a little too, which guides the moves.
CONGESTION_ROUNDING, DENSITY_ROUNDING = (0.17, 0.025), (0.09, 0.015)
# What a move's wires may gain, in multiples of their mean price; and the tolls' error, in temperatures.
HOPE, DOUBT = 1.2, 0.5
# A sweep takes time for each pin, and for each macro as long as for a few pins. Few macros settle sooner.
_USUAL_WORK, _PINS_PER_MACRO, _SWEEPS_PER_MACRO = 1_250_000_000, 2, 60
_USUAL_NET = 7  # A moved pin reroutes its whole net, so nets of more pins than this set the time instead.


def usual_sweeps(design: Design) -> int:
    """Return the moves per macro that take a minute or two, or fewer if the design is small."""
    nets, movable = design.netlist.nets, ~design.netlist.fixed
    macros, reached = int(movable.sum()), int(np.diff(nets.start)[nets.net_of_pin][movable[nets.node]].sum())
    work = max(len(nets.node) + _PINS_PER_MACRO * macros, reached // _USUAL_NET)
    return min(_USUAL_WORK // work, _SWEEPS_PER_MACRO * macros)


def polish(
    design: Design, position: Floats, sweeps: int, seeds: Sequence[int], threads: int = 1
) -> list[Floats]:
    """Return for each seed a legal placement that costs no more than ``position``.

    Each tries ``sweeps`` moves per macro. Odd seeds start hotter. ``threads`` change no result.
    """
    macros = int((~design.netlist.fixed).sum())
    if not sweeps * macros:
        return [position for _ in seeds]
    rounds = -(-sweeps * macros // max(SWEEPS_PER_ROUND * macros, min(LEAST_MOVES, sweeps * macros // 25)))
    circuit = _circuit(design)
    chains = [_Chain(design, circuit, position, -(-sweeps * macros // rounds), seed) for seed in seeds]
    # The threads meet now and then, so that progress shows and Ctrl-C is heard.
    parts = np.array_split(np.linspace(0, 1, rounds), -(-sweeps * macros // MOVES_PER_REPORT))
    for part in tracked(parts if chains else [], "Polishing"):
        list(in_threads(partial(_Chain.advance, stages=part), chains, threads))
    return [chain.best for chain in chains]


class _Chain:
    """One polish, and the best placement that it has passed."""

    def __init__(self, design: Design, circuit: Circuit, position: Floats, moves: int, seed: int) -> None:
        self._design, self._circuit, self._moves = design, circuit, moves
        self._schedule = SCHEDULES[seed % len(SCHEDULES)]
        self._drawer, self._scratch = (
            MoveDrawer(design, self._schedule.heat, seed),
            new_scratch(design.canvas),
        )
        self._found = found = survey(design, position)
        count, nets = len(found.lengths), circuit.nets
        self._state = State(
            position.copy(),
            found.maps,
            found.routes,
            new_buckets(design),
            found.lengths,
            tolls=np.zeros_like(self._scratch.steps),
            paid=np.zeros(count),
            trial=np.zeros((count, 2)),
            touched=np.zeros(count + 1, dtype=np.uint32),
            mark=np.zeros(count, dtype=np.uint8),
            before=np.zeros((2, 2)),
        )
        for node in np.flatnonzero(design.netlist.hard).tolist():
            file_macro(self._state.buckets, self._state.position, node)
        self._wires = np.bincount(nets.node, nets.weight[nets.net_of_pin], len(position)).astype(np.float64)
        self.best, self._least = position, cost_of(design, found).proxy
        self._unit = self._least / (~design.netlist.fixed).sum()

    def advance(self, stages: Floats) -> None:
        """Take a round at each of these points of the schedule, which runs from 0 to 1."""
        design, state, canvas = self._design, self._state, self._design.canvas
        for stage in stages:
            temperature = _at(self._schedule.temperature, stage) * self._unit
            hinge = _hinge(self._found, stage, _at(self._schedule.emphasis, stage))
            set_tolls(self._circuit, state, hinge)
            toll = state.tolls.max(axis=2).sum() / (2 * canvas.rows * canvas.columns * canvas.pitch.mean())
            hope = self._wires * HOPE * (wirelength_scale(design) + toll)
            moves = self._drawer.draw(state.position, self._moves, temperature)
            try_moves(self._circuit, state, self._scratch, hinge, moves, hope, DOUBT * temperature)
            # The moves keep the survey's arrays up to date.
            if (cost := cost_of(design, self._found).proxy) < self._least:
                self.best, self._least = state.position.copy(), cost


def _at(ends: tuple[float, float], stage: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** stage)


def _circuit(design: Design) -> Circuit:
    netlist = design.netlist
    nets, net_of_pin = netlist.turned_nets, netlist.nets.net_of_pin.astype(np.uint32)
    # Nets of one size follow each other, so that the processor foresees their loops.
    pins = np.lexsort((np.diff(nets.start)[net_of_pin], nets.node)).astype(np.uint32)
    start = np.searchsorted(nets.node[pins], np.arange(len(netlist.names) + 1))
    wires = nets, nets.weight * wirelength_scale(design), net_of_pin, start, pins
    return Circuit(design.canvas, design.keepouts, *wires, netlist.outline, netlist.hard, *design.bounds)


def _hinge(found: Survey, stage: float, emphasis: float) -> Hinge:
    congested, dense = worst(found.congestion, 20), worst(found.density, 10)
    level = np.array([congested[0], congested[0], dense[0]])
    rounding = [_at(CONGESTION_ROUNDING, stage)] * 2 + [_at(DENSITY_ROUNDING, stage)]
    price = [emphasis * CONGESTION_WEIGHT / len(congested)] * 2
    price += [DENSITY_WEIGHT * 0.5 / len(dense)]
    return Hinge(level, np.maximum(level, 0.01) * rounding, np.array(price))
