"""Read and write Circuit Training's ``.plc`` files: a placement, with the canvas in its comments."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.files import atomic_write
from pstl_lightning.placement.design import ORIENTATIONS, Design, Floats, Kind, Netlist, check_setting
from pstl_lightning.placement.io.text import number, read_text, rows

# The labels on each header line, and the field of Canvas that follows each.
_HEADER = (
    {"Columns": "columns", "Rows": "rows"},
    {"Width": "width", "Height": "height"},
    {"Routes per micron, hor": "horizontal_routes", "ver": "vertical_routes"},
    {"Routes used by macros, hor": "horizontal_macro_routes", "ver": "vertical_macro_routes"},
    {"Smoothing factor": "smoothing"},
)


def read_plc(path: Path, netlist: Netlist) -> tuple[Netlist, dict[str, float]]:
    """Return ``netlist`` as the file places it, and the canvas settings that the file gives.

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
    return replace(netlist, position=position, orientation=orientation, fixed=fixed), _settings(path, text)


def _settings(path: Path, text: str) -> dict[str, float]:
    settings = {}
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.lstrip().startswith("#"):
            continue
        where, comment = f"{path}, line {line}", " ".join(content.lstrip("# \t").split())
        for labels in _HEADER:
            own_line = any(re.match(rf"{label} ?:", comment, re.I) for label in labels if label != "ver")
            for label, name in labels.items():
                if own_line and (found := re.search(rf"\b{label} ?: ?(\S*)", comment, re.I)):
                    settings[name] = check_setting(name, number(found[1].rstrip(","), where), where)
    return settings


def write_plc(path: Path, design: Design, position: Floats) -> None:
    """Write a placement with all its digits. Standard cells lie at the centre of their soft macro."""
    netlist, settings = design.original, design.canvas._asdict()
    lines = ["# Placement file for Circuit Training"]
    for labels in _HEADER:
        lines.append("# " + "  ".join(f"{label} : {settings[name]}" for label, name in labels.items()))
    lines.append("# node_index x y orientation fixed")
    for node, (x, y) in enumerate(position[design.owner].tolist()):
        turn = "-" if netlist.kind[node] == Kind.PORT else ORIENTATIONS[netlist.orientation[node]]
        lines.append(f"{netlist.number[node]} {x} {y} {turn} {int(netlist.fixed[node])}")
    with atomic_write(path) as partial:
        partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
