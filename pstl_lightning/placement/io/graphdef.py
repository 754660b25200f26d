"""Read Circuit Training's ``netlist.pb.txt``, a TensorFlow GraphDef as protobuf text.

One pattern matches a whole attribute, since a general protobuf parser takes many seconds on a real netlist.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.placement.design import ORIENTATIONS, Kind, Netlist, Pin, pack_nets
from pstl_lightning.placement.io.comments import Floorplan, read_comments
from pstl_lightning.placement.io.text import number, read_text

_STRING = r"""(?:"(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+')"""
_GAP = r"(?:[\s,;]++|#[^\n]*+)*+"
_OPEN = rf"\s*+:?{_GAP}\{{{_GAP}"
_KEY = rf"key\s*+:\s*+({_STRING}){_GAP}"
_VALUE = rf"value{_OPEN}\w++\s*+:\s*+({_STRING}|[^\s}}#]++){_GAP}\}}{_GAP}"
_ITEM = re.compile(
    rf"{_GAP}(?:attr{_OPEN}(?:{_KEY}{_VALUE}|{_VALUE}{_KEY})\}}"
    rf"|(name|input|op|device)\s*+:\s*+({_STRING})|(node)\s*+:?{_GAP}\{{|(\}})|(\S[^\n]*+)|\Z)"
)
_HEAD = re.compile(_GAP)
_KINDS = {"MACRO": Kind.HARD, "PORT": Kind.PORT, "STDCELL": Kind.CELL}


@dataclass
class _Node:
    path: Path
    line: int
    name: str = ""
    sinks: list[str] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}, node {self.name!r}"

    @property
    def type(self) -> str:
        return self.attributes.get("type", "").upper()

    def value(self, key: str, default: float | None = None, least: float = -math.inf) -> float:
        if key not in self.attributes:
            if default is None:
                raise InputError(f"{self.where} has no {key}. Add that attribute.")
            return default
        value = number(self.attributes[key], self.where)
        if value < least:
            raise InputError(f"{self.where}: {key} is {value:g}, and cannot be negative.")
        return value


def read_graphdef(path: Path) -> tuple[Netlist, Floorplan]:
    text = read_text(path)
    nodes = [node for node in _parse(path, text) if node.name != "__metadata__"]
    numbers = [index for index, node in enumerate(nodes) if node.type != "MACRO_PIN"]
    owners = [nodes[index] for index in numbers]
    if not owners:
        raise InputError(f"{path} has no macro, cell or port. Give a Circuit Training netlist.pb.txt.")
    kind = np.array([_kind(node) for node in owners], dtype=np.int64)
    pins = _pins(nodes, owners)
    drivers = [node for node in nodes if node.sinks]
    for node in drivers:
        if unknown := [sink for sink in node.sinks if sink not in pins]:
            raise InputError(
                f"{node.where} drives the unknown pin {unknown[0]!r}. Correct the name, or copy the file "
                "again if it is truncated."
            )
    netlist = Netlist(
        names=tuple(node.name for node in owners),
        kind=kind,
        size=np.array([_size(node) for node in owners]),
        position=np.array([(node.value("x", math.nan), node.value("y", math.nan)) for node in owners]),
        orientation=np.array([_orientation(node) for node in owners], dtype=np.int64),
        fixed=kind == Kind.PORT,
        number=np.array(numbers, dtype=np.int64),
        nets=pack_nets(
            [[pins[name] for name in (node.name, *node.sinks)] for node in drivers],
            (node.value("weight", 1.0, least=0) for node in drivers),
        ),
    )
    # As in Circuit Training, only the comments above the first node count.
    return netlist, read_comments(path, _HEAD.match(text)[0])  # type: ignore[index]


def _parse(path: Path, text: str) -> list[_Node]:
    nodes: list[_Node] = []
    node, line, counted = None, 1, 0
    for match in _ITEM.finditer(text):
        key, value, early_value, late_key, label, string, opening, closing, _ = match.groups()
        if node and (key or late_key):
            value = value or early_value
            node.attributes[(key or late_key)[1:-1]] = value[1:-1] if value[0] in "\"'" else value
        elif node and label:
            if label == "name":
                node.name = string[1:-1]
            elif label == "input":
                node.sinks.append(string[1:-1])
        elif node and closing:
            nodes.append(node)
            node = None
        elif match.lastindex:
            start = match.start(match.lastindex)
            line, counted = line + text.count("\n", counted, start), start
            if node or not opening:
                raise InputError(
                    f"{path}, line {line}: cannot read {match[match.lastindex][:40]!r}. The file is "
                    "truncated, or is not a Circuit Training netlist of 'node { ... }' blocks."
                )
            node = _Node(path, line)
    if node:
        raise InputError(f"{node.where} never ends: the file is truncated. Copy it again.")
    return nodes


def _pins(nodes: list[_Node], owners: list[_Node]) -> dict[str, Pin]:
    index = {node.name: place for place, node in enumerate(owners)}
    pins: dict[str, Pin] = {}
    for node in nodes:
        if not node.name or node.name in pins:
            raise InputError(f"{node.where}: each node needs a name of its own. Rename it.")
        if node.type != "MACRO_PIN":
            pins[node.name] = (index[node.name], 0.0, 0.0)
        elif (macro := node.attributes.get("macro_name", "")) in index:
            pins[node.name] = (index[macro], node.value("x_offset", 0.0), node.value("y_offset", 0.0))
        else:
            raise InputError(f"{node.where} is a pin of the unknown macro {macro!r}. Correct its macro_name.")
    return pins


def _kind(node: _Node) -> Kind:
    if node.type not in _KINDS:
        raise InputError(f"{node.where} has type {node.type!r}. Use MACRO, MACRO_PIN, PORT or STDCELL.")
    # Circuit Training's rule: the letter case of the type is not reliable.
    return Kind.SOFT if node.type == "MACRO" and node.name.startswith("Grp") else _KINDS[node.type]


def _size(node: _Node) -> tuple[float, float]:
    if node.type == "PORT":
        return 0.0, 0.0
    return node.value("width", least=0), node.value("height", least=0)


def _orientation(node: _Node) -> int:
    word = node.attributes.get("orientation", "N").upper().replace("-", "N")
    if word not in ORIENTATIONS:
        raise InputError(f"{node.where} has orientation {word!r}. Use one of {', '.join(ORIENTATIONS)}.")
    return ORIENTATIONS.index(word)
