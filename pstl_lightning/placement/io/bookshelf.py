"""Read Bookshelf designs, and write their ``.pl`` files."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.placement.design import (
    ORIENTATIONS,
    Bools,
    Design,
    Floats,
    Kind,
    Netlist,
    Nets,
    Pin,
    check_setting,
    pack_nets,
)
from pstl_lightning.placement.io.text import number, read_text, rows

# The format has no unit; this is the ibm benchmarks'.
UNITS_PER_MICRON = 100


def read_bookshelf(aux: Path) -> tuple[Netlist, dict[str, float]]:
    """Return the netlist that an ``.aux`` file names, and the size of its canvas."""
    files = _named_files(aux)
    origin, extent, row_height = _read_rows(files[".scl"])
    index, size, terminal, overhead = _read_nodes(files[".nodes"])
    rows_high = (size[:, 1] / row_height).round(6)
    tall = (rows_high > 1) & (terminal | (rows_high != 2))
    netlist = Netlist(
        names=tuple(index),
        kind=np.where(tall, Kind.HARD, np.where(terminal, Kind.PORT, Kind.CELL)).astype(np.int64),
        size=size / UNITS_PER_MICRON,
        position=np.full(size.shape, np.nan),
        orientation=np.zeros(len(index), dtype=np.int64),
        fixed=terminal,
        number=np.arange(len(index)),
        nets=_read_nets(files[".nets"], index, size, files.get(".wts")),
        origin=(float(origin[0]), float(origin[1])),
        overhead=overhead,
    )
    netlist = read_pl(files[".pl"], netlist)
    # A pad outside the rows blocks nothing, however tall it is.
    extent = extent / UNITS_PER_MICRON
    outside = terminal & (np.abs(netlist.position - extent / 2) >= (extent + netlist.outline) / 2).any(axis=1)
    sides = zip(("width", "height"), extent, strict=True)
    settings = {name: check_setting(name, length, str(files[".scl"])) for name, length in sides}
    return replace(netlist, kind=np.where(outside, Kind.PORT, netlist.kind)), settings


def read_pl(path: Path, netlist: Netlist) -> Netlist:
    """Return ``netlist`` as a ``.pl`` file places it."""
    index = {name: node for node, name in enumerate(netlist.names)}
    corner, orientation = np.full(netlist.size.shape, np.nan), netlist.orientation.copy()
    fixed, overhead, kind = netlist.fixed.copy(), set(netlist.overhead), netlist.kind.copy()
    for where, words in _rows(path):
        marks = [word.upper() for word in words[3:]]
        if len(words) < 3 or not {*marks} <= {*ORIENTATIONS, "/FIXED", "/FIXED_NI"}:
            raise _malformed(where, "name x y : orientation [/FIXED]")
        node = _lookup(index, words[0], where)
        corner[node] = number(words[1], where), number(words[2], where)
        for mark in marks:
            if mark in ORIENTATIONS:
                orientation[node] = ORIENTATIONS.index(mark)
            else:
                fixed[node] = True
        if "/FIXED_NI" in marks:
            overhead.add(node)
    kind[list(overhead)] = Kind.PORT
    turned = replace(netlist, kind=kind, orientation=orientation, fixed=fixed, overhead=frozenset(overhead))
    if (missing := np.isnan(corner[:, 0]) & fixed).any():
        name = netlist.names[missing.argmax()]
        raise InputError(f"{path} has no line for the terminal {name!r}. Copy it again if it is truncated.")
    return replace(turned, position=(corner - netlist.origin) / UNITS_PER_MICRON + turned.outline / 2)


def write_pl(path: Path, design: Design, position: Floats) -> None:
    """Write lower-left corners in Bookshelf's units. Standard cells lie at the centre of their soft macro."""
    netlist = design.original
    corners = (position[design.owner] - netlist.outline / 2) * UNITS_PER_MICRON + netlist.origin
    lines = ["UCLA pl 1.0", ""]
    for node, (x, y) in enumerate(corners.tolist()):
        name, turn = re.sub(r"\s", "_", netlist.names[node]), ORIENTATIONS[netlist.orientation[node]]
        mark = " /FIXED_NI" if node in netlist.overhead else " /FIXED" * bool(netlist.fixed[node])
        lines.append(f"{name} {x:.15g} {y:.15g} : {turn}{mark}")
    with atomic_write(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _named_files(aux: Path) -> dict[str, Path]:
    files = {}
    for _, words in _rows(aux):
        for name in words[1:]:
            path = aux.parent / name
            gzipped = aux.parent / f"{name}.gz"
            suffix = Path(name.removesuffix(".gz")).suffix.lower()
            files[suffix] = gzipped if gzipped.exists() and not path.exists() else path
    for suffix in (".nodes", ".nets", ".pl", ".scl"):
        if suffix not in files:
            raise InputError(f"{aux} names no {suffix} file. Add it after the colon.")
    return files


def _read_nodes(path: Path) -> tuple[dict[str, int], Floats, Bools, frozenset[int]]:
    index: dict[str, int] = {}
    sizes, terminal, overhead, declared = [], [], [], {}
    for where, words in _rows(path):
        if words[0].lower() in ("numnodes", "numterminals") and len(words) == 2:
            declared[words[0].lower()] = number(words[1], where)
            continue
        if len(words) < 3 or " ".join(words[3:]).lower() not in ("", "terminal", "terminal_ni"):
            raise _malformed(where, "name width height [terminal]")
        if words[0] in index:
            raise InputError(f"{where}: {words[0]!r} is listed twice. Give each node a name of its own.")
        index[words[0]] = len(index)
        sizes.append((number(words[1], where), number(words[2], where)))
        if min(sizes[-1]) < 0:
            raise InputError(f"{where}: the size of {words[0]!r} cannot be negative.")
        terminal.append(len(words) == 4)
        if words[-1].lower() == "terminal_ni":
            overhead.append(index[words[0]])
    _check_count(path, declared, "NumNodes", len(index))
    _check_count(path, declared, "NumTerminals", sum(terminal))
    if not index:
        raise InputError(f"{path} lists no nodes. Copy it again.")
    return index, np.array(sizes), np.array(terminal), frozenset(overhead)


def _read_nets(path: Path, index: dict[str, int], size: Floats, weights: Path | None) -> Nets:
    nets: list[list[tuple[int, Pin]]] = []
    heads, declared = [], {}
    for where, words in _rows(path):
        key = words[0].lower()
        if key in ("numnets", "numpins") and len(words) == 2:
            declared[key] = number(words[1], where)
        elif key == "netdegree" and len(words) > 1:
            heads.append((where, number(words[1], where), "".join(words[2:])))
            nets.append([])
        elif nets and len(words) in (1, 2, 4):
            # The driver is the first output, else the first bidirectional pin, else the first pin.
            rank = {"O": 0, "B": 1}.get("".join(words[1:2]).upper(), 2)
            node = _lookup(index, words[0], where)
            x, y = (_offset(word, size[node, axis], where) for axis, word in enumerate(words[2:] or "00"))
            nets[-1].append((rank, (node, x, y)))
        else:
            raise _malformed(where, "NetDegree : k' or 'node I|O|B : dx dy")
    for (where, degree, _), net in zip(heads, nets, strict=True):
        if degree != len(net):
            raise InputError(
                f"{where}: the net should have {degree:g} pins, but {len(net)} follow. Copy the file again "
                "if it is truncated."
            )
    if not nets and "numnets" not in declared:
        raise InputError(f"{path} lists no nets. Copy it again.")
    _check_count(path, declared, "NumNets", len(nets))
    _check_count(path, declared, "NumPins", sum(map(len, nets)))
    given = _read_weights(weights) if weights and weights.exists() else {}
    kept = [(net, name) for net, (*_, name) in zip(nets, heads, strict=True) if len(net) > 1]
    pins = [[pin for _, pin in sorted(net, key=lambda entry: entry[0])] for net, _ in kept]
    return pack_nets(pins, (given.get(name, 1.0) for _, name in kept))


def _offset(word: str, side: float, where: str) -> float:
    """Older files give it in percent of the node's side, as ``%50``."""
    length = number(word[1:], where) * side / 100 if word[0] == "%" else number(word, where)
    return length / UNITS_PER_MICRON


def _read_weights(path: Path) -> dict[str, float]:
    weights = {}
    for where, words in _rows(path):
        if len(words) < 2 or number(words[1], where) < 0:
            raise _malformed(where, "name weight")
        weights[words[0]] = number(words[1], where)
    return weights


def _read_rows(path: Path) -> tuple[Floats, Floats, float]:
    """Return the corner and the extent of the rows' bounding box, and the height of the tallest row."""
    boxes, ended = [], 0
    values: dict[str, float] = {}
    for where, words in _rows(path):
        key = words[0].lower()
        ended += key == "end"
        if key in ("numrows", "coordinate", "height", "sitespacing") and len(words) > 1:
            values[key] = number(words[1], where)
        elif key == "subroworigin":
            if len(words) != 4 or not {"coordinate", "height"} <= values.keys():
                raise _malformed(where, "SubrowOrigin : x NumSites : n', after 'Coordinate' and 'Height")
            left, bottom = number(words[1], where), values["coordinate"]
            width = number(words[3], where) * values.get("sitespacing", 1)
            boxes.append((left, bottom, left + width, bottom + values["height"]))
    _check_count(path, values, "NumRows", ended)
    if not boxes:
        raise InputError(f"{path} has no rows, so the canvas is unknown. Add 'CoreRow ... End' blocks.")
    low, high = np.hsplit(np.array(boxes), 2)
    return low.min(axis=0), high.max(axis=0) - low.min(axis=0), float((high - low)[:, 1].max())


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    # A colon is only a separator, except inside a name.
    text = re.sub(r"(?<!\S):|:(?!\S)|:(?=[-.\d]+\s)", " ", read_text(path))
    return (row for row in rows(path, text) if row[1][0].upper() != "UCLA")


def _lookup(index: dict[str, int], name: str, where: str) -> int:
    if name not in index:
        raise InputError(f"{where}: the design has no node {name!r}. Correct the name, or give its own file.")
    return index[name]


def _check_count(path: Path, declared: dict[str, float], key: str, found: int) -> None:
    if (count := declared.get(key.lower(), found)) != found:
        raise InputError(
            f"{path} says {key} : {count:.0f}, but has {found}. Copy it again if it is truncated."
        )


def _malformed(where: str, form: str) -> InputError:
    return InputError(f"{where}: expected '{form}'. Correct the line, or copy a truncated file again.")
