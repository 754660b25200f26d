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
    add_net,
    cell_of,
    new_scratch,
    smooth_wires,
)
from pstl_lightning.placement.design import Bools, Canvas, Design, Floats, Ints, Nets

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
    cells: Ints  # (pins, 2): each pin's column and row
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
    cells, lengths = np.empty((len(nets.node), 2), dtype=np.int64), np.empty(len(nets.weight))
    if position.shape != netlist.size.shape or not np.isfinite(position).all():
        raise ValueError(f"{design.name} needs a finite x and y for each of its {len(netlist.names)} nodes.")
    position = np.ascontiguousarray(position, dtype=np.float64)
    _survey(scratch, design.canvas, nets, netlist.outline, netlist.hard, position, cells, lengths)
    found = Survey(design.canvas, scratch.maps, cells, lengths)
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
def net_length(nets: Nets, position: Floats, net: int) -> float:
    left = bottom = np.inf
    right = top = -np.inf
    for pin in range(nets.start[net], nets.start[net + 1]):
        x = position[nets.node[pin], 0] + nets.offset[pin, 0]
        y = position[nets.node[pin], 1] + nets.offset[pin, 1]
        left, right, bottom, top = min(left, x), max(right, x), min(bottom, y), max(top, y)
    return right - left + top - bottom


@kernel
def locate_pin(canvas: Canvas, nets: Nets, position: Floats, pin: int, cells: Ints) -> None:
    x = position[nets.node[pin], 0] + nets.offset[pin, 0]
    y = position[nets.node[pin], 1] + nets.offset[pin, 1]
    cells[pin, 0] = cell_of(x, canvas.width / canvas.columns, canvas.columns)
    cells[pin, 1] = cell_of(y, canvas.height / canvas.rows, canvas.rows)


@kernel
def _survey(
    scratch: Scratch,
    canvas: Canvas,
    nets: Nets,
    outline: Floats,
    hard: Bools,
    position: Floats,
    cells: Ints,
    lengths: Floats,
) -> None:
    for pin in range(len(cells)):
        locate_pin(canvas, nets, position, pin, cells)
    for net in range(len(lengths)):
        lengths[net] = net_length(nets, position, net)
        add_net(scratch, cells, nets.start[net], nets.start[net + 1], max(nets.weight[net], 1.0))
    smooth_wires(scratch, canvas)
    for node in range(len(position)):
        x, y = position[node, 0], position[node, 1]
        add_macro(scratch, canvas, x, y, outline[node, 0], outline[node, 1], hard[node], 1.0)
