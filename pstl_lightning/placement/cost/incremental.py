"""Try moves of one or two macros against the proxy cost, working out only what each move changes.

The mean of the k largest values equals ``t + sum(max(value - t, 0)) / k`` when ``t`` is the k-th largest,
and is less for no other ``t``. With ``t`` held for a while, a move's cost is a sum over the cells it touches.

Most moves fail, so each is judged in three steps that cost more and more: by the macros' own area, then by
their wires at a fixed toll per cell, and only then by the congestion that those wires really cause.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.placement.buckets import Buckets, file_macro, trade
from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import (
    DENSITY,
    Scratch,
    add_macro,
    empty_into,
    lines_of,
    sharing_lines,
    smooth_wires,
)
from pstl_lightning.placement.cost.routes import Bytes, Routes, add_route, locate_pin, net_length, route, toll
from pstl_lightning.placement.design import Bools, Canvas, Floats, Ints, Keepouts, Nets
from pstl_lightning.placement.legality import collides, on_blockage

Indices = NDArray[np.uint32]
_TOUCHED, _REROUTED = 1, 2


class Circuit(NamedTuple):
    """What no move changes. Node ``k`` has the pins ``pins[start[k]:start[k + 1]]``."""

    canvas: Canvas
    keepouts: Keepouts
    nets: Nets
    price: Floats  # of a micron of each net
    net_of_pin: Indices
    start: Ints
    pins: Indices
    outline: Floats
    is_hard: Bools
    low: Floats
    high: Floats


class State(NamedTuple):
    position: Floats
    maps: Floats
    routes: Routes
    buckets: Buckets
    lengths: Floats
    tolls: Floats  # (direction, line, cell): see toll
    paid: Floats  # each net's toll
    trial: Floats  # (nets, 2): length and toll
    touched: Indices  # the nets of the move at hand
    mark: Bytes  # per net: _TOUCHED, and _REROUTED if a pin is in another cell
    before: Floats  # (2, 2): where the moved macros stood


class Moves(NamedTuple):
    """Move ``k`` shifts ``nodes[k, 0]``, after it trades places with ``nodes[k, 1]`` unless that is -1."""

    nodes: Ints
    shift: Floats
    allowance: Floats  # the rise in cost at which the move is still kept


class Hinge(NamedTuple):
    """For each map: its k-th largest value, how far the kink there is rounded, and the slope above it."""

    level: Floats
    width: Floats
    price: Floats


@kernel
def set_tolls(circuit: Circuit, state: State, hinge: Hinge) -> None:
    """Charge each cell what one more wire through it would now cost."""
    for direction in range(2):
        lines, cells, tracks = lines_of(circuit.canvas, direction)
        level, steepness = hinge.level[direction], 0.5 / hinge.width[direction]
        for line in range(lines):
            first, last = sharing_lines(circuit.canvas, line, lines)
            price = hinge.price[direction] / ((last - first) * tracks)
            for cell in range(cells):
                slope = 0.0
                for near in range(first, last):
                    slope += min(max((state.maps[direction, near, cell] - level) * steepness + 0.5, 0.0), 1.0)
                state.tolls[direction, line, cell + 1] = state.tolls[direction, line, cell] + price * slope
    for net in range(len(state.paid)):
        state.paid[net] = toll(state.tolls, state.routes, circuit.nets, net, state.routes.current[net])


@kernel
def try_moves(
    circuit: Circuit, state: State, scratch: Scratch, hinge: Hinge, moves: Moves, hope: Floats, doubt: float
) -> None:
    """Keep each move that is legal and raises the cost by less than its allowance.

    ``hope`` is the most that each node's wires are expected to gain per micron, and ``doubt`` the error that
    is granted to the tolls.
    """
    for move in range(len(moves.nodes)):
        nodes, allowance = moves.nodes[move, : 1 if moves.nodes[move, 1] < 0 else 2], moves.allowance[move]
        keep, touched = _displace(circuit, state, nodes, moves.shift[move]), 0
        if keep:
            hoped = _move_macros(circuit, state, scratch, nodes, hope)
            denser = _rise(state.maps, scratch, hinge, DENSITY, DENSITY + 1)
            congested = _rise(state.maps, scratch, hinge, 0, DENSITY)
            keep = denser + congested < allowance + hoped
            if keep:
                touched = _move_pins(circuit, state, nodes)
                longer, dearer, rerouted = _try_nets(circuit, state, touched)
                keep = denser + longer + congested + dearer < allowance + doubt
                if keep and rerouted:
                    _reroute(circuit, state, scratch, touched)
                    congested = _rise(state.maps, scratch, hinge, 0, DENSITY)
                keep = keep and denser + longer + congested < allowance
            empty_into(scratch, state.maps, keep)
        if not keep:
            _take_back(circuit, state, nodes, touched > 0)
        _settle(state, touched, keep)


@kernel
def _displace(circuit: Circuit, state: State, nodes: Ints, shift: Floats) -> bool:
    position = state.position
    for index in range(len(nodes)):
        state.before[index, 0], state.before[index, 1] = position[nodes[index], 0], position[nodes[index], 1]
    trade(position, nodes[0], nodes[len(nodes) - 1])
    for index in range(len(nodes)):
        node = nodes[index]
        for axis in range(2):
            moved = position[node, axis] + (shift[axis] if index == 0 else 0.0)
            position[node, axis] = min(max(moved, circuit.low[node, axis]), circuit.high[node, axis])
        if circuit.is_hard[node]:
            file_macro(state.buckets, position, node)
    for index in range(len(nodes)):
        node = nodes[index]
        x, y = position[node, 0], position[node, 1]
        if circuit.is_hard[node]:
            if collides(
                circuit.canvas, circuit.keepouts, circuit.outline, position, state.buckets, node, x, y
            ):
                return False
        elif on_blockage(circuit.keepouts, x, y, 0.0, 0.0, 1.0):
            return False
    return True


@kernel
def _move_macros(circuit: Circuit, state: State, scratch: Scratch, nodes: Ints, hope: Floats) -> float:
    """Move their areas in the scratch's maps. Return what their wires may gain."""
    hoped = 0.0
    for index in range(len(nodes)):
        node = nodes[index]
        width, height, x, y = circuit.outline[node, 0], circuit.outline[node, 1], 0.0, 0.0
        for arriving in range(2):
            x = state.position[node, 0] if arriving else state.before[index, 0]
            y = state.position[node, 1] if arriving else state.before[index, 1]
            add_macro(scratch, circuit.canvas, x, y, width, height, circuit.is_hard[node], 2.0 * arriving - 1)
        hoped += hope[node] * (abs(x - state.before[index, 0]) + abs(y - state.before[index, 1]))
    return hoped


@kernel
def _move_pins(circuit: Circuit, state: State, nodes: Ints) -> int:
    """Mark and list the nets of ``nodes``. Return how many are new to the list."""
    touched = 0
    for index in range(len(nodes)):
        node = nodes[index]
        x, y = state.position[node, 0], state.position[node, 1]
        for entry in range(circuit.start[node], circuit.start[node + 1]):
            pin = circuit.pins[entry]
            state.touched[touched] = net = circuit.net_of_pin[pin]
            touched += state.mark[net] == 0
            state.mark[net] |= _TOUCHED + _REROUTED * locate_pin(
                state.routes, circuit.canvas, circuit.nets, pin, x, y
            )
    return touched


@kernel
def _try_nets(circuit: Circuit, state: State, touched: int) -> tuple[float, float, bool]:
    """Return the rise in wirelength cost and in tolls, and whether any net takes another route."""
    nets, routes, longer, dearer, rerouted = circuit.nets, state.routes, 0.0, 0.0, False
    for index in range(touched):
        net = state.touched[index]
        state.trial[net, 0] = net_length(routes, nets, net)
        longer += circuit.price[net] * (state.trial[net, 0] - state.lengths[net])
        if state.mark[net] & _REROUTED:
            spare, rerouted = 1 - routes.current[net], True
            route(routes, nets, net, spare)
            state.trial[net, 1] = toll(state.tolls, routes, nets, net, spare)
            dearer += state.trial[net, 1] - state.paid[net]
    return longer, dearer, rerouted


@kernel
def _reroute(circuit: Circuit, state: State, scratch: Scratch, touched: int) -> None:
    for index in range(touched):
        net = state.touched[index]
        for which in range(2 if state.mark[net] & _REROUTED else 0):
            sign = -1.0 if which == state.routes.current[net] else 1.0
            add_route(scratch, state.routes, circuit.nets, net, which, sign)
    smooth_wires(scratch, circuit.canvas)


@kernel
def _excess(value: float, width: float) -> float:
    """``max(value, 0)``, with the kink rounded over ``-width..width``."""
    near = min(max(value + width, 0.0), 2 * width)
    return near * near * (0.25 / width) + max(value - width, 0.0)


@kernel
def _rise(maps: Floats, scratch: Scratch, hinge: Hinge, first: int, last: int) -> float:
    """Return what the scratch's layers from ``first`` to before ``last`` add to the cost."""
    total = 0.0
    for layer in range(first, last):
        level, width, rise = hinge.level[layer], hinge.width[layer], 0.0
        for line in range(scratch.lines[layer, 0], scratch.lines[layer, 1]):
            for cell in range(scratch.span[layer, line, 0], scratch.span[layer, line, 1]):
                value = maps[layer, line, cell] - level
                rise += _excess(value + scratch.maps[layer, line, cell], width) - _excess(value, width)
        total += rise * hinge.price[layer]
    return total


@kernel
def _take_back(circuit: Circuit, state: State, nodes: Ints, pins_moved: bool) -> None:
    for index in range(len(nodes)):
        node, x, y = nodes[index], state.before[index, 0], state.before[index, 1]
        state.position[node, 0], state.position[node, 1] = x, y
        if circuit.is_hard[node]:
            file_macro(state.buckets, state.position, node)
        for entry in range(circuit.start[node], circuit.start[node + 1] if pins_moved else 0):
            locate_pin(state.routes, circuit.canvas, circuit.nets, circuit.pins[entry], x, y)


@kernel
def _settle(state: State, touched: int, keep: bool) -> None:
    for index in range(touched):
        net = state.touched[index]
        if keep:
            state.lengths[net] = state.trial[net, 0]
            if state.mark[net] & _REROUTED:
                state.paid[net], state.routes.current[net] = (
                    state.trial[net, 1],
                    1 - state.routes.current[net],
                )
        state.mark[net] = 0
