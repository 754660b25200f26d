"""The graph that the default policy reads: every node, described relative to others of its kind.

Nothing here has a unit or depends on the size of the design, so that one policy can serve all designs.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from pstl_lightning.placement.cost import survey
from pstl_lightning.placement.design import Design, Floats, Ints, Kind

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
