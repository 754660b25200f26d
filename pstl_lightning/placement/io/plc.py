"""Read and write Circuit Training's ``.plc`` files: a placement, with the canvas in its comments."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.placement.design import ORIENTATIONS, Design, Floats, Kind, Netlist
from pstl_lightning.placement.io.comments import Floorplan, read_comments, write_comments
from pstl_lightning.placement.io.text import number, read_text, rows


def read_plc(path: Path, netlist: Netlist) -> tuple[Netlist, Floorplan]:
    """Return ``netlist`` as the file places it, and the floorplan in its comments.

    A file lists every node, or none if it only describes the canvas.
    """
    text = read_text(path)
    position, orientation, fixed = netlist.position.copy(), netlist.orientation.copy(), netlist.fixed.copy()
    node_of = {index: node for node, index in enumerate(netlist.number.tolist())}
    listed = np.zeros(len(node_of), dtype=bool)
    for where, words in rows(path, text):
        if len(words) != 5 or not words[0].isdecimal() or words[4] not in ("0", "1"):
            raise InputError(
                f"{where}: expected 'index x y orientation fixed', such as '7 12.5 30 N 0', but found "
                f"{' '.join(words)[:60]!r}. The file is truncated, or is not a .plc file."
            )
        node, turn = node_of.get(int(words[0][:20])), words[3].upper()
        if node is None:
            raise InputError(
                f"{where}: the netlist has no macro, cell or port with index {words[0]}. Give the .plc file "
                "of this design."
            )
        if listed[node]:
            raise InputError(f"{where}: {netlist.names[node]!r} is placed twice. Remove one of the lines.")
        if turn in ORIENTATIONS:
            orientation[node] = ORIENTATIONS.index(turn)
        elif turn != "-":
            raise InputError(f"{where}: {turn!r} is no orientation. Use - or {', '.join(ORIENTATIONS)}.")
        position[node] = number(words[1], where), number(words[2], where)
        fixed[node] = words[4] == "1" or netlist.kind[node] == Kind.PORT
        listed[node] = True
    if listed.any() and not listed.all():
        node = int(listed.argmin())
        raise InputError(
            f"{path} has no line for {netlist.names[node]!r} (index {netlist.number[node]}). "
            "The file is truncated, or belongs to another design."
        )
    return replace(netlist, position=position, orientation=orientation, fixed=fixed), read_comments(
        path, text
    )


def write_plc(path: Path, design: Design, position: Floats) -> None:
    """Write a placement with all its digits. Standard cells lie at the centre of their soft macro."""
    netlist = design.original
    lines = ["# Placement file for Circuit Training", *write_comments(design)]
    lines.append("# node_index x y orientation fixed")
    for node, (x, y) in enumerate(position[design.owner].tolist()):
        turn = "-" if netlist.kind[node] == Kind.PORT else ORIENTATIONS[netlist.orientation[node]]
        lines.append(f"{netlist.number[node]} {x} {y} {turn} {int(netlist.fixed[node])}")
    with atomic_write(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
