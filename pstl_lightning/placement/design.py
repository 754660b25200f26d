"""A design: nodes, the nets between them, and the canvas that they lie on. Lengths are microns."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pstl_lightning.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Pin = tuple[int, float, float]  # node, and the offset from its centre

MAX_GRID = 128
ORIENTATIONS = ("N", "FN", "S", "FS", "E", "FE", "W", "FW")
_SIGNS = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1), (1, -1), (-1, -1), (-1, 1), (1, 1)])
_FIRST_SIDEWAYS = ORIENTATIONS.index("E")


class Kind(IntEnum):
    HARD = 0
    SOFT = 1
    PORT = 2
    CELL = 3


class Canvas(NamedTuple):
    """The area, its grid, and routing tracks per micron. The defaults are Circuit Training's."""

    width: float
    height: float
    columns: int
    rows: int
    horizontal_routes: float = 70.33
    vertical_routes: float = 74.51
    horizontal_macro_routes: float = 51.79
    vertical_macro_routes: float = 51.79
    smoothing: int = 5

    @property
    def extent(self) -> Floats:
        return np.array([self.width, self.height])

    @property
    def pitch(self) -> Floats:
        """The width and height of a grid cell."""
        return np.array([self.width / self.columns, self.height / self.rows])


class Keepouts(NamedTuple):
    """Where hard macros may not lie: within ``halo`` of each other, or on a blockage.

    A blockage is left, bottom, right, top and its rate: the share of its area that counts as filled. At a
    rate of 1 it bars soft macros too.
    """

    halo: float = 0.0
    blockages: Floats = np.zeros((0, 5))

    def filled(self, counts: tuple[int, int], pitch: Floats) -> Floats:
        """Return the density that the blockages give each cell (row, column) of a grid."""
        shares = []
        for axis, count in enumerate(counts):
            low, high = (
                self.blockages[:, [side]] / pitch[axis] - np.arange(count) for side in (axis, axis + 2)
            )
            shares.append(high.clip(0, 1) - low.clip(0, 1))
        return np.asarray(np.minimum((shares[1].T * self.blockages[:, 4]) @ shares[0], 1))


def check_setting(name: str, value: float, where: str) -> float:
    """Return one field of ``Canvas``, or the halo, in its own type, or say what is wrong with it."""
    if name not in (*Canvas._fields, "halo"):
        raise InputError(f"{where}: {name!r} is no canvas setting. Choose from {', '.join(Canvas._fields)}.")
    if name in ("columns", "rows", "smoothing"):
        least = int(name != "smoothing")
        if not least <= value <= MAX_GRID or value != int(value):
            raise InputError(f"{where}: {name} must be a whole number, {least} to {MAX_GRID}, not {value:g}.")
        return int(value)
    may_be_zero = "macro" in name or name == "halo"
    if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
        raise InputError(f"{where}: {name} must be {'0 or ' * may_be_zero}positive, not {value:g}.")
    return float(value)


class Nets(NamedTuple):
    """Net ``k`` owns the pins ``start[k]:start[k + 1]``, its driver first."""

    start: Ints
    node: Ints
    offset: Floats  # (pins, 2)
    weight: Floats

    @property
    def net_of_pin(self) -> Ints:
        return np.repeat(np.arange(len(self.weight)), np.diff(self.start))


def pack_nets(nets: Sequence[Sequence[Pin]], weights: Iterable[float]) -> Nets:
    pins = np.array([pin for net in nets for pin in net], dtype=np.float64).reshape(-1, 3)
    start = np.cumsum([0, *map(len, nets)], dtype=np.int64)
    return Nets(start, pins[:, 0].astype(np.int64), pins[:, 1:].copy(), np.fromiter(weights, np.float64))


class Links(NamedTuple):
    """Driver-sink pairs, merged for each two nodes that they join."""

    ends: Ints  # (links, 2), the lower node first
    offset: Floats  # (links, 2): the mean of the first end's pin offset less the second's
    weight: Floats


@dataclass(frozen=True, eq=False)
class Netlist:
    """Macros, ports and standard cells, as a file gives them. Pins are part of the nets, not nodes."""

    names: tuple[str, ...]
    kind: Ints
    size: Floats  # (nodes, 2), in orientation N
    position: Floats  # (nodes, 2), centres; NaN where no file gives one
    orientation: Ints  # into ORIENTATIONS
    fixed: Bools
    number: Ints  # each node's index in a .plc file
    nets: Nets  # offsets in orientation N
    origin: tuple[float, float] = (0.0, 0.0)  # the canvas's corner in a Bookshelf file's own units
    overhead: frozenset[int] = frozenset()  # Bookshelf's terminal_NI: ports that macros may lie under

    @cached_property
    def hard(self) -> Bools:
        return np.asarray(self.kind == Kind.HARD)

    @cached_property
    def outline(self) -> Floats:
        """Each node's width and height as it is turned."""
        return np.where((self.orientation >= _FIRST_SIDEWAYS)[:, None], self.size[:, ::-1], self.size)

    @cached_property
    def area(self) -> Floats:
        return self.size[:, 0] * self.size[:, 1]

    @cached_property
    def turned_nets(self) -> Nets:
        """The nets, with pin offsets as their nodes are turned."""
        turn, offset = self.orientation[self.nets.node], self.nets.offset
        offset = np.where((turn >= _FIRST_SIDEWAYS)[:, None], offset[:, ::-1], offset) * _SIGNS[turn]
        return self.nets._replace(offset=np.ascontiguousarray(offset))

    @cached_property
    def links(self) -> Links:
        nets, count = self.turned_nets, len(self.names)
        net = nets.net_of_pin
        sink = np.flatnonzero((nets.node != nets.node[nets.start[net]]) & (nets.weight[net] > 0))
        pins = np.stack([nets.start[net[sink]], sink], axis=1)
        pins = np.take_along_axis(pins, np.argsort(nets.node[pins], axis=1), axis=1)
        keys, link = np.unique(nets.node[pins] @ [count, 1], return_inverse=True)
        weight, offset = np.zeros(len(keys)), np.zeros((len(keys), 2))
        np.add.at(weight, link, nets.weight[net[sink]])
        apart = nets.offset[pins[:, 0]] - nets.offset[pins[:, 1]]
        np.add.at(offset, link, nets.weight[net[sink], None] * apart)
        return Links(np.stack(np.divmod(keys, count), axis=1), offset / weight[:, None], weight)


@dataclass(frozen=True, eq=False)
class Design:
    """A netlist of macros and ports on its canvas.

    ``original`` is the netlist as read, and ``owner`` gives the node of ``netlist`` that stands for each of
    its nodes. The two differ only where standard cells were clustered.
    """

    name: str
    netlist: Netlist
    canvas: Canvas
    original: Netlist
    owner: Ints
    keepouts: Keepouts = Keepouts()  # noqa: RUF009

    @cached_property
    def fingerprint(self) -> str:
        """Tells placement problems apart; the positions of movable macros play no part."""
        netlist = self.netlist
        parts = (
            netlist.kind,
            netlist.outline,
            netlist.fixed,
            netlist.position[netlist.fixed],
            *netlist.turned_nets,
        )
        data = b"".join(part.tobytes() for part in parts) + repr(tuple(self.canvas)).encode()
        halo, blockages = self.keepouts
        data += blockages.tobytes() + (repr(halo).encode() if halo else b"")
        return hashlib.blake2b(data, digest_size=8).hexdigest()

    @cached_property
    def blocked(self) -> Floats:
        """The density of each cell (row, column) before any macro is placed."""
        return self.keepouts.filled((self.canvas.columns, self.canvas.rows), self.canvas.pitch)

    def blank(self) -> Floats:
        """Return positions with fixed nodes in place and all others at the centre of the canvas."""
        return np.where(self.netlist.fixed[:, None], self.netlist.position, self.canvas.extent / 2)

    def onto_canvas(self, position: Floats) -> Floats:
        """Return ``position`` with each movable macro shifted just enough to lie on the canvas."""
        low, high = self.bounds
        return np.where(self.netlist.fixed[:, None], position, np.clip(position, low, high))

    @cached_property
    def bounds(self) -> tuple[Floats, Floats]:
        """The least and greatest centre of each node, a hair inside so that rounding cannot push it out."""
        extent = self.canvas.extent
        low = np.minimum(self.netlist.outline / 2 + 1e-9 * extent, extent / 2)
        return low, extent - low


def make_canvas(settings: Mapping[str, float], netlist: Netlist, where: str) -> Canvas:
    """Complete ``settings`` with the defaults, and with a grid that suits the hard macros."""
    if "width" not in settings or "height" not in settings:
        raise InputError(
            f"{where} does not give the size of the canvas. Add the line '# Width : W  Height : H' to the "
            ".plc file."
        )
    outline = netlist.outline[netlist.hard & (netlist.area > 0)]
    grid = {
        "columns": _cells(outline, settings["width"]),
        "rows": _cells(outline[:, ::-1], settings["height"]),
    }
    return Canvas._make((Canvas._field_defaults | grid | dict(settings))[name] for name in Canvas._fields)


def _cells(outline: Floats, length: float) -> int:
    """Return the fewest cells along the first axis at which macros on the grid waste little room."""
    counts = np.arange(24, MAX_GRID + 1)
    pitch = length / counts[:, None]
    taken = (np.ceil(outline[:, 0] / pitch - 1e-9) * pitch) @ outline[:, 1]
    return int(counts[np.maximum(taken, 1.2 * outline.prod(axis=1).sum()).argmin()])
