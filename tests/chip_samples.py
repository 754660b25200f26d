"""Small random designs, written in the real file formats."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Sample:
    """``nodes`` maps a name to its attributes, and ``sinks`` a driver to the names that it drives."""

    nodes: dict
    sinks: dict
    columns: int = 8
    rows: int = 7
    width: float = 80.0
    height: float = 63.0
    smoothing: int = 1
    routes: tuple = (1.5, 2.0, 0.5, 0.75)
    fixed: set = field(default_factory=set)

    def graphdef(self):
        blocks = []
        for name, attributes in self.nodes.items():
            lines = [f'  name: "{name}"', *(f'  input: "{sink}"' for sink in self.sinks.get(name, ()))]
            for key, value in attributes.items():
                text = f'placeholder: "{value}"' if isinstance(value, str) else f"f: {value}"
                lines.append(f'  attr {{\n    key: "{key}"\n    value {{\n      {text}\n    }}\n  }}')
            blocks.append("node {\n" + "\n".join(lines) + "\n}\n")
        return "# A sample.\n" + "".join(blocks)

    def plc(self):
        lines = [
            f"# Columns : {self.columns}  Rows : {self.rows}",
            f"# Width : {self.width}  Height : {self.height}",
            "# Routes per micron, hor : {} ver : {}".format(*self.routes[:2]),
            "# Routes used by macros, hor : {}  ver : {}".format(*self.routes[2:]),
            f"# Smoothing factor : {self.smoothing}",
        ]
        for index, (name, node) in enumerate(self.nodes.items()):
            if "macro_name" not in node:
                fixed = int(node["type"] == "PORT" or name in self.fixed)
                lines.append(f"{index} {node['x']} {node['y']} {node.get('orientation', '-')} {fixed}")
        return "\n".join(lines) + "\n"

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "netlist.pb.txt").write_text(self.graphdef(), encoding="utf-8")
        (folder / "initial.plc").write_text(self.plc(), encoding="utf-8")
        return folder


def sample(seed=0, hard=6, soft=12, ports=4, cells=0, nets=40, turns=("N",), **canvas):
    """Return a design with random sizes, nets and positions. Its placement is not legal."""
    random, made = np.random.default_rng(seed), Sample({}, {}, **canvas)
    pins = []

    def add(name, kind, size=None, **more):
        x, y = random.uniform(0, (made.width, made.height)).round(3).tolist()
        made.nodes[name] = {"type": kind, "x": x, "y": y, **more}
        if size:
            made.nodes[name] |= dict(
                zip(("width", "height"), random.uniform(*size, 2).round(2).tolist(), strict=True)
            )

    def add_pin(owner, name, kind, reach):
        x, y = random.uniform(-reach, reach, 2).round(2).tolist()
        made.nodes[f"{owner}/{name}"] = {"type": kind, "macro_name": owner, "x_offset": x, "y_offset": y}
        pins.append(f"{owner}/{name}")

    for index in range(ports):
        add(f"p[{index}]", "PORT")
        made.nodes[f"p[{index}]"]["xy"[index % 2]] = 0.0
        pins.append(f"p[{index}]")
    for index in range(hard):
        add(f"ram{index}", "MACRO", (6, 17), orientation=str(random.choice(turns)))
        for pin in range(3):
            add_pin(f"ram{index}", f"P{pin}", "MACRO_PIN", 3)
    for index in range(soft):
        add(f"Grp_{index}", "macro", (3, 9))
        for pin in range(3):
            add_pin(f"Grp_{index}", f"P{pin}", "macro_pin", 0)
    for index in range(cells):
        add(f"cell{index}", "STDCELL", (1, 3))
        pins.append(f"cell{index}")
    for driver in random.permutation(pins)[:nets].tolist():
        others = [pin for pin in pins if pin != driver]
        made.sinks[driver] = random.permutation(others)[: random.integers(1, 5)].tolist()
        made.nodes[driver]["weight"] = float(random.choice([0.5, 1, 1, 3]))
    return made


BOOKSHELF = {
    "aux": "RowBasedPlacement : tiny.nodes tiny.nets tiny.wts tiny.pl tiny.scl\n",
    "nodes": "UCLA nodes 1.0\n# a comment\nNumNodes : 7\nNumTerminals : 2\n"
    "ram 400 300\nrom 300 300\na 20 100\nb 40 100\nc 20 100\npad 1 1 terminal\nblock 200 200 terminal\n",
    "nets": "UCLA nets 1.0\nNumNets : 3\nNumPins : 7\n"
    "NetDegree : 3 n0\n a I\n ram O : 100 -50\n rom I : 0 25\n"
    "NetDegree : 2 n1\n b I : 0 0\n pad B\n"
    "NetDegree : 2 n2\n c I\n a I\n",
    "wts": "UCLA wts 1.0\nn1 2.5\n",
    "pl": "UCLA pl 1.0\nram 100 200 : N\nrom 900 200 : FS\na 600 700 : N\nb 700 700 : N\nc 800 700 : N\n"
    "pad 99 500 : N /FIXED\nblock 1800 1000 : N /FIXED\n",
    "scl": "UCLA scl 1.0\nNumRows : 10\n"
    + "".join(
        f"CoreRow Horizontal\n Coordinate : {200 + 100 * row}\n Height : 100\n Sitespacing : 2\n"
        " SubrowOrigin : 100 Numsites : 1000\nEnd\n"
        for row in range(10)
    ),
}


def write_bookshelf(folder, **changed):
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, text in (BOOKSHELF | changed).items():
        (folder / f"tiny.{suffix}").write_text(text)
    return folder / "tiny.aux"
