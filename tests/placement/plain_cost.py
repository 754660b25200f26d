"""The proxy cost and legality of a sample, written out slowly and with none of the package's code."""

from itertools import combinations, product
from math import floor

import numpy as np

TURNS = {
    "N": lambda a, b: (a, b),
    "FN": lambda a, b: (-a, b),
    "S": lambda a, b: (-a, -b),
    "FS": lambda a, b: (a, -b),
    "E": lambda a, b: (b, -a),
    "FE": lambda a, b: (-b, -a),
    "W": lambda a, b: (-b, a),
    "FW": lambda a, b: (b, a),
}


def point(made, name):
    node = made.nodes[name]
    if "macro_name" not in node:
        return node["x"], node["y"]
    owner = made.nodes[node["macro_name"]]
    dx, dy = TURNS[owner.get("orientation", "N")](node["x_offset"], node["y_offset"])
    return owner["x"] + dx, owner["y"] + dy


def box(node):
    width, height = map(abs, TURNS[node.get("orientation", "N")](node["width"], node["height"]))
    return node["x"] - width / 2, node["y"] - height / 2, node["x"] + width / 2, node["y"] + height / 2


def route(cells):
    """Yield (direction, line, from, to) for distinct cells, the driver's first."""
    if len(cells) != 3:
        (cs, rs), *others = cells
        for c, r in others:
            yield from [("h", rs, cs, c), ("v", c, rs, r)]
        return
    (c1, r1), (c2, r2), (c3, r3) = sorted(cells)
    if c1 < c2 < c3 and min(r1, r3) < r2 < max(r1, r3):
        yield from [("h", r1, c1, c2), ("v", c2, r1, r2), ("h", r2, c2, c3), ("v", c3, r2, r3)]
    elif c1 < c2 == c3 and r1 < min(r2, r3):
        yield from [("h", r1, c1, c2), ("v", c2, r1, max(r2, r3))]
    elif r2 == r3:
        yield from [("h", r1, c1, c2), ("v", c2, r1, r2), ("h", r2, c2, c3)]
    else:
        (r1, c1), (r2, c2), (r3, c3) = sorted((r, c) for c, r in cells)
        yield from [("h", r2, min(c1, c2, c3), max(c1, c2, c3)), ("v", c1, r1, r2), ("v", c3, r2, r3)]


def plain_cost(made):
    columns, rows = made.columns, made.rows
    gw, gh = made.width / columns, made.height / rows

    def cell(x, y):
        return min(max(floor(x / gw), 0), columns - 1), min(max(floor(y / gh), 0), rows - 1)

    length = weights = 0
    wires = {"h": np.zeros((rows, columns)), "v": np.zeros((columns, rows))}
    for driver, sinks in made.sinks.items():
        weight, points = made.nodes[driver].get("weight", 1), [point(made, name) for name in (driver, *sinks)]
        length, weights = length + weight * np.ptp(points, axis=0).sum(), weights + weight
        for direction, line, a, b in route(list(dict.fromkeys(cell(*each) for each in points))):
            near = wires[direction][max(line - made.smoothing, 0) : line + made.smoothing + 1]
            near[:, min(a, b) : max(a, b)] += max(weight, 1) / len(near)

    area, horizontal, vertical = np.zeros((rows, columns)), wires["h"], wires["v"].T
    for node in (node for node in made.nodes.values() if "width" in node):
        left, bottom, right, top = box(node)
        (c0, r0), (c1, r1) = cell(left, bottom), cell(right, top)
        shared = {}
        for r, c in product(range(r0, r1 + 1), range(c0, c1 + 1)):
            dx, dy = (
                min(right, (c + 1) * gw) - max(left, c * gw),
                min(top, (r + 1) * gh) - max(bottom, r * gh),
            )
            shared[r, c] = (dx, dy) if dx > 0 and dy > 0 else (0, 0)
        spare_row = r1 > r0 and any(
            abs(dy - gh) > 1e-5 for (r, _), (_, dy) in shared.items() if r in (r0, r1)
        )
        spare_column = c1 > c0 and any(
            abs(dx - gw) > 1e-5 for (_, c), (dx, _) in shared.items() if c in (c0, c1)
        )
        for (r, c), (dx, dy) in shared.items():
            area[r, c] += dx * dy / (gw * gh)
            if node["type"] == "MACRO":
                vertical[r, c] += 0 if spare_row and r == r1 else dx * made.routes[3]
                horizontal[r, c] += 0 if spare_column and c == c1 else dy * made.routes[2]

    pooled = np.sort(np.append(horizontal / (gh * made.routes[0]), vertical / (gw * made.routes[1])))
    densest = np.sort(area.ravel())[-(area.size // 10) :] if area.size >= 10 else area[area > 0]
    wirelength = length / (made.width + made.height) / weights
    density, congestion = densest.mean() / 2, pooled[-max(pooled.size // 20, 1) :].mean()
    return wirelength, density, congestion, wirelength + density / 2 + congestion / 2


def plainly_legal(design, position):
    """With no tolerance at all."""
    netlist = design.netlist
    low, high = position - netlist.outline / 2, position + netlist.outline / 2
    macros = netlist.area > 0
    pairs = combinations(np.flatnonzero(netlist.hard), 2)
    apart = all((np.minimum(high[a], high[b]) <= np.maximum(low[a], low[b])).any() for a, b in pairs)
    return apart and (low[macros] >= 0).all() and (high[macros] <= design.canvas.extent).all()
