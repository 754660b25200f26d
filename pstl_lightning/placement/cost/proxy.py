"""The proxy cost of Circuit Training, as TILOS's open evaluator computes it."""

from typing import NamedTuple

import numpy as np

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import (
    DENSITY,
    HORIZONTAL,
    VERTICAL,
    Scratch,
    add_macro,
    new_scratch,
    smooth_wires,
)
from pstl_lightning.placement.cost.routes import Routes, add_route, locate_pin, net_length, new_routes, route
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Nets

DENSITY_WEIGHT = CONGESTION_WEIGHT = 0.5


class Cost(NamedTuple):
    wirelength: float
    density: float
    congestion: float
    proxy: float


class Survey(NamedTuple):
    """Everything that the cost of one placement is made from."""

    canvas: Canvas
    maps: Floats  # laid out as Scratch.maps
    routes: Routes
    lengths: Floats  # each net's half perimeter

    @property
    def density(self) -> Floats:
        """(row, column)"""
        return self.maps[DENSITY, : self.canvas.rows, : self.canvas.columns]

    @property
    def congestion(self) -> Floats:
        """(horizontal or vertical, row, column)"""
        both = np.stack([self.maps[HORIZONTAL], self.maps[VERTICAL].T])
        return both[:, : self.canvas.rows, : self.canvas.columns]


def survey(design: Design, position: Floats) -> Survey:
    netlist, scratch = design.netlist, new_scratch(design.canvas)
    nets = netlist.turned_nets
    routes, lengths = new_routes(nets), np.empty(len(nets.weight))
    if position.shape != netlist.size.shape or not np.isfinite(position).all():
        raise ValueError(f"{design.name} needs a finite x and y for each of its {len(netlist.names)} nodes.")
    position = np.ascontiguousarray(position, dtype=np.float64)
    _survey(scratch, design.canvas, nets, netlist.outline, netlist.hard, position, routes, lengths)
    found = Survey(design.canvas, scratch.maps, routes, lengths)
    found.density[:] += design.blocked
    return found


def proxy_cost(design: Design, position: Floats) -> Cost:
    """Return the cost of ``design`` with its nodes centred at ``position`` (nodes, 2)."""
    return cost_of(design, survey(design, position))


def cost_of(design: Design, found: Survey) -> Cost:
    wirelength = float((found.lengths * design.netlist.nets.weight).sum()) * wirelength_scale(design)
    if found.density.size >= 10:
        density = 0.5 * float(worst(found.density, 10).mean())
    else:
        density = 0.5 * float(found.density.sum()) / max(int(np.count_nonzero(found.density)), 1)
    congestion = float(worst(found.congestion, 20).mean())
    proxy = wirelength + DENSITY_WEIGHT * density + CONGESTION_WEIGHT * congestion
    return Cost(wirelength, density, congestion, proxy)


def wirelength_scale(design: Design) -> float:
    """Return what one micron of a net of weight 1 costs."""
    return 1 / ((design.canvas.width + design.canvas.height) * (float(design.netlist.nets.weight.sum()) or 1))


def worst(values: Floats, one_in: int) -> Floats:
    """Return the largest of every ``one_in`` values, at least one; the least of them comes first."""
    count = max(values.size // one_in, 1)
    return np.partition(values, -count, axis=None)[-count:]


@kernel
def _survey(
    scratch: Scratch,
    canvas: Canvas,
    nets: Nets,
    outline: Floats,
    hard: Bools,
    position: Floats,
    routes: Routes,
    lengths: Floats,
) -> None:
    for pin in range(len(nets.node)):
        locate_pin(routes, canvas, nets, pin, position[nets.node[pin], 0], position[nets.node[pin], 1])
    for net in range(len(lengths)):
        lengths[net] = net_length(routes, nets, net)
        route(routes, nets, net, 0)
        add_route(scratch, routes, nets, net, 0, 1.0)
    smooth_wires(scratch, canvas)
    for node in range(len(position)):
        x, y = position[node, 0], position[node, 1]
        add_macro(scratch, canvas, x, y, outline[node, 0], outline[node, 1], hard[node], 1.0)
