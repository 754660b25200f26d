"""Made-up designs, for trying things out and for timing."""

import numpy as np
from scipy.spatial import KDTree

from pstl_lightning.placement.design import Design, Kind, Netlist, make_canvas, pack_nets

_HARD_SHARE, _SOFT_SHARE = 0.3, 0.35
"""Of the canvas."""
_NETS_PER_NODE, _NEAR = 5, 16


def generate_design(hard: int, soft: int, seed: int) -> Design:
    """Return macros and ports whose nets join those that lie near each other in a hidden layout."""
    random, macros = np.random.default_rng(seed), hard + soft
    ports, side = 4 * int(macros**0.5), 20 * macros**0.5
    kind = np.repeat([Kind.HARD, Kind.SOFT, Kind.PORT], [hard, soft, ports])
    size = random.uniform(1, 2, (len(kind), 2)) * (kind != Kind.PORT)[:, None]
    for own, share in ((kind == Kind.HARD, _HARD_SHARE), (kind == Kind.SOFT, _SOFT_SHARE)):
        size[own] *= side * min((share / size[own].prod(axis=1).sum(initial=1e-9)) ** 0.5, 0.1)
    position = random.uniform(0, side, size.shape)
    position[np.arange(macros, len(kind)), np.arange(ports) % 2] = side * (np.arange(ports) // 2 % 2)
    near = KDTree(position).query(position, min(_NEAR, len(kind)))[1].repeat(_NETS_PER_NODE, axis=0)
    nets = [
        [(int(node), 0.0, 0.0) for node in (own[0], *random.choice(own[1:], random.integers(1, 4), False))]
        for own in near
    ]
    prefixes = {Kind.HARD: "ram", Kind.SOFT: "Grp_", Kind.PORT: "port"}
    netlist = Netlist(
        names=tuple(f"{prefixes[own]}{node}" for node, own in enumerate(kind)),
        kind=kind,
        size=size,
        position=np.where((kind == Kind.PORT)[:, None], position, np.nan),
        orientation=np.zeros_like(kind),
        fixed=kind == Kind.PORT,
        number=np.arange(len(kind)),
        nets=pack_nets(nets, random.integers(20, 100, len(nets)).tolist()),
    )
    canvas = make_canvas({"width": side, "height": side, "smoothing": 2}, netlist, "")
    return Design(f"generated{seed}", netlist, canvas, netlist, np.arange(len(kind)))
