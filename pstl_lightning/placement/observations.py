"""What each policy sees: Circuit Training's graph of macros and ports, and the default policy's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from pstl_lightning.placement.cost.proxy import survey
from pstl_lightning.placement.design import MAX_GRID, Design, Floats, Ints, Kind

Singles = NDArray[np.float32]

# Circuit Training pads its arrays to these sizes, and divides its counts by them.
_MOST_NODES, _MOST_EDGES = 5000, 70000


class Observer:
    """The graph's nodes are the macros in netlist order, and then one for each grid cell that has ports."""

    def __init__(self, design: Design) -> None:
        netlist, canvas, links = design.netlist, design.canvas, design.netlist.links
        is_port = netlist.kind == Kind.PORT
        grid = np.array([canvas.columns, canvas.rows])
        cells = np.clip(netlist.position[is_port] / canvas.pitch, 0, grid - 1).astype(np.int64)
        cells, cluster = np.unique(cells, axis=0, return_inverse=True)
        self._macros = np.flatnonzero(~is_port)
        self.node_of: Ints = np.cumsum(~is_port) - 1
        self.node_of[is_port] = len(self._macros) + cluster.ravel()

        ends = np.sort(self.node_of[links.ends], axis=1)
        apart = ends[:, 0] != ends[:, 1]
        edges, edge = np.unique(ends[apart], axis=0, return_inverse=True)
        weight = np.bincount(edge.ravel(), links.weight[apart], len(edges))
        self.edges: Ints = edges
        self.edge_weight: Singles = (weight * len(weight) / (weight.sum() or 1)).astype(np.float32)

        self._scale = canvas.width + canvas.height
        hard = netlist.hard[self._macros]
        on_edge = np.where(cells == 0, 0, np.where(cells == grid - 1, grid, cells + 0.5)) * canvas.pitch
        macros, ports = np.zeros((len(hard), 8)), np.zeros((len(cells), 8))
        macros[:, 2:4] = netlist.outline[self._macros] * hard[:, None] / self._scale
        macros[:, 4], macros[:, 5], macros[:, 7] = hard, ~hard, netlist.fixed[self._macros]
        ports[:, :2], ports[:, 6:] = on_edge / self._scale, 1
        self._nodes = np.vstack([macros, ports]).astype(np.float32)

        routes = (canvas.horizontal_routes, canvas.vertical_routes)
        blocked = (canvas.horizontal_macro_routes, canvas.vertical_macro_routes)
        self.facts: Singles = np.hstack(
            [
                weight.sum() / _MOST_EDGES,
                np.array([hard.sum(), (~hard).sum(), len(cells)]) / _MOST_NODES,
                (np.array([routes, blocked]) * canvas.extent[::-1]).ravel() / 1000,
                grid / MAX_GRID,
                canvas.extent / self._scale,
            ]
        ).astype(np.float32)

    def nodes(self, position: Floats, placed: Ints) -> Singles:
        """Return (nodes, 8): x, y, width, height, and whether hard, soft, a port cluster and placed."""
        nodes = self._nodes.copy()
        nodes[: len(self._macros), :2] = position[self._macros] / self._scale
        nodes[self.node_of[placed], 7] = 1
        return nodes


# Hard and soft macros each have their own columns, which are zero for the other kind and for ports.
TRAITS = ("present", "wires", "horizontal congestion", "vertical congestion", "edge", "area", "reach")
FEATURES = 2 * len(TRAITS)


class Graph(NamedTuple):
    features: Floats  # (nodes, FEATURES)
    edges: Ints  # (2, edges): receiver, sender; each link in both directions
    weight: Floats  # sums to 1 for each receiver


def describe(design: Design, position: Floats) -> Graph:
    """Describe the nodes as they lie in a finished placement."""
    netlist, canvas, links = design.netlist, design.canvas, design.netlist.links
    edges = np.hstack([links.ends.T, links.ends.T[::-1]])
    weight = np.tile(links.weight, 2)
    wires = np.bincount(edges[0], weight, len(position))
    weight = weight / wires[edges[0]]
    length = (np.abs(position[edges[0]] - position[edges[1]]) / canvas.pitch).sum(axis=1)
    column, row = np.clip(position / canvas.pitch, 0, [canvas.columns - 1, canvas.rows - 1]).astype(int).T
    congestion = gaussian_filter(survey(design, position).congestion, (0, 1.5, 1.5), mode="nearest")
    traits = np.column_stack(
        [
            np.log1p(wires),
            *congestion[:, row, column],
            np.abs(position / canvas.extent - 0.5).max(axis=1),
            np.log(netlist.area / canvas.pitch.prod() + 0.02),
            np.log1p(np.bincount(edges[0], weight * length, len(position))),
        ]
    )
    features = np.zeros((len(position), 2, len(TRAITS)))
    for kind in (Kind.HARD, Kind.SOFT):
        if (members := netlist.kind == kind).any():
            own = traits[members]
            features[members, kind, 0] = 1
            features[members, kind, 1:] = ((own - own.mean(axis=0)) / (own.std(axis=0) + 0.01)).clip(-2, 2)
    return Graph(features.reshape(-1, FEATURES), edges, weight)
