"""Try moves of one or two macros against the proxy cost, working out only what each move changes.

The mean of the k largest values equals ``t + sum(max(value - t, 0)) / k`` when ``t`` is the k-th largest,
and is less for no other ``t``. With ``t`` held for a while, a move's cost is a sum over the cells it touches.
"""

from typing import NamedTuple

from pstl_lightning.placement.compiled import kernel
from pstl_lightning.placement.cost.maps import DENSITY, Scratch, add_macro, add_net, empty_into, smooth_wires
from pstl_lightning.placement.cost.proxy import locate_pin, net_length
from pstl_lightning.placement.design import Bools, Canvas, Floats, Ints, Keepouts, Nets
from pstl_lightning.placement.legality import collides, on_blockage
from pstl_lightning.placement.rollout import trade


class Circuit(NamedTuple):
    """What no move changes. Node ``k`` has the pins ``pins[start[k]:start[k + 1]]``."""

    canvas: Canvas
    keepouts: Keepouts
    nets: Nets
    price: Floats  # of a micron of each net
    net_of_pin: Ints
    start: Ints
    pins: Ints
    outline: Floats
    is_hard: Bools
    hard: Ints
    low: Floats
    high: Floats


class State(NamedTuple):
    position: Floats
    maps: Floats
    cells: Ints
    lengths: Floats
    trial_cells: Ints
    trial_lengths: Floats
    touched: Ints  # the nets of the move at hand
    mark: Ints  # per net: 0 untouched, 1 touched, 2 with a pin in another cell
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
def try_moves(
    circuit: Circuit, state: State, scratch: Scratch, hinge: Hinge, moves: Moves, hope: float
) -> None:
    """Keep each move that is legal and raises the cost by less than its allowance.

    A move that is ``hope`` over its allowance before routing, which takes most of the time, is not routed.
    """
    for move in range(len(moves.nodes)):
        nodes = moves.nodes[move, : 1 if moves.nodes[move, 1] < 0 else 2]
        keep = _displace(circuit, state, nodes, moves.shift[move])
        touched = 0
        if keep:
            _move_macros(circuit, state, scratch, nodes)
            rise = _rise(state.maps, scratch, hinge, DENSITY)
            keep = rise < moves.allowance[move] + 2 * hope
            if keep:
                touched, longer = _measure_nets(circuit, state, nodes)
                rise += longer
                keep = rise < moves.allowance[move] + hope
            if keep:
                _reroute(circuit, state, scratch, touched)
                for direction in range(2):
                    rise += _rise(state.maps, scratch, hinge, direction)
                keep = rise < moves.allowance[move]
            empty_into(scratch, state.maps, keep)
        _settle(circuit, state, nodes, touched, keep)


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
    for index in range(len(nodes)):
        node = nodes[index]
        if circuit.is_hard[node]:
            if collides(circuit.canvas, circuit.keepouts, circuit.outline, position, circuit.hard, node):
                return False
        elif on_blockage(circuit.keepouts, position[node, 0], position[node, 1], 0.0, 0.0, 1.0):
            return False
    return True


@kernel
def _move_macros(circuit: Circuit, state: State, scratch: Scratch, nodes: Ints) -> None:
    for half in range(2 * len(nodes)):
        node, arriving = nodes[half // 2], half % 2
        x = state.position[node, 0] if arriving else state.before[half // 2, 0]
        y = state.position[node, 1] if arriving else state.before[half // 2, 1]
        width, height = circuit.outline[node, 0], circuit.outline[node, 1]
        add_macro(scratch, circuit.canvas, x, y, width, height, circuit.is_hard[node], 2.0 * arriving - 1)


@kernel
def _measure_nets(circuit: Circuit, state: State, nodes: Ints) -> tuple[int, float]:
    """List the nets of ``nodes``; return their count and the rise in wirelength cost."""
    touched, rise = 0, 0.0
    for index in range(len(nodes)):
        for entry in range(circuit.start[nodes[index]], circuit.start[nodes[index] + 1]):
            pin = circuit.pins[entry]
            net = circuit.net_of_pin[pin]
            if state.mark[net] == 0:
                state.mark[net], state.touched[touched] = 1, net
                touched += 1
                state.trial_lengths[net] = net_length(circuit.nets, state.position, net)
                rise += circuit.price[net] * (state.trial_lengths[net] - state.lengths[net])
            locate_pin(circuit.canvas, circuit.nets, state.position, pin, state.trial_cells)
            if (
                state.trial_cells[pin, 0] != state.cells[pin, 0]
                or state.trial_cells[pin, 1] != state.cells[pin, 1]
            ):
                state.mark[net] = 2
    return touched, rise


@kernel
def _reroute(circuit: Circuit, state: State, scratch: Scratch, touched: int) -> None:
    nets = circuit.nets
    for side in range(2):
        cells, sign = (state.trial_cells, 1.0) if side else (state.cells, -1.0)
        for index in range(touched):
            net = state.touched[index]
            if state.mark[net] == 2:
                add_net(
                    scratch, cells, nets.start[net], nets.start[net + 1], sign * max(nets.weight[net], 1.0)
                )
    smooth_wires(scratch, circuit.canvas)


@kernel
def _excess(value: float, width: float) -> float:
    """``max(value, 0)``, with the kink rounded over ``-width..width``."""
    near = min(max(value + width, 0.0), 2 * width)
    return near * near * (0.25 / width) + max(value - width, 0.0)


@kernel
def _rise(maps: Floats, scratch: Scratch, hinge: Hinge, layer: int) -> float:
    level, width, rise = hinge.level[layer], hinge.width[layer], 0.0
    for line in range(maps.shape[1]):
        for cell in range(scratch.span[layer, line, 0], scratch.span[layer, line, 1]):
            value = maps[layer, line, cell] - level
            rise += _excess(value + scratch.maps[layer, line, cell], width) - _excess(value, width)
    return float(rise * hinge.price[layer])


@kernel
def _settle(circuit: Circuit, state: State, nodes: Ints, touched: int, keep: bool) -> None:
    """Make the trial the state, or the state the trial."""
    for index in range(touched):
        net = state.touched[index]
        state.mark[net] = 0
        if keep:
            state.lengths[net] = state.trial_lengths[net]
    winner, loser = (state.trial_cells, state.cells) if keep else (state.cells, state.trial_cells)
    for index in range(len(nodes)):
        node = nodes[index]
        if not keep:
            state.position[node, 0], state.position[node, 1] = state.before[index, 0], state.before[index, 1]
        for entry in range(circuit.start[node], circuit.start[node + 1] if touched else 0):
            pin = circuit.pins[entry]
            loser[pin, 0], loser[pin, 1] = winner[pin, 0], winner[pin, 1]
