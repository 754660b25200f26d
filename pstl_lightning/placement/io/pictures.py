"""Pictures of a placement, and of the costs over episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from pstl_lightning.figures import save_picture
from pstl_lightning.placement.cost.proxy import cost_of, survey
from pstl_lightning.placement.design import Design, Floats, Kind

Curve = Mapping[str, Sequence[float]]
_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2


def draw_placement(path: Path, design: Design, position: Floats) -> None:
    """Draw the canvas, and beside it the worse of each cell's horizontal and vertical congestion."""
    netlist, canvas, found = design.netlist, design.canvas, survey(design, position)
    cost = cost_of(design, found)
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    layout, heat = figure.subplots(1, 2)
    boxes = position[:, None] + netlist.outline[:, None] * _CORNERS
    styles = {
        "soft macro": (netlist.kind == Kind.SOFT, "#e69f0088", "none"),
        "hard macro": (netlist.hard & ~netlist.fixed, "#56a0d3cc", "#17456b"),
        "fixed macro": (netlist.hard & netlist.fixed, "#999999", "#333333"),
    }
    for label, (members, face, edge) in styles.items():
        if members.any():
            layout.add_collection(PolyCollection(list(boxes[members]), fc=face, ec=edge, lw=0.5, label=label))
    if len(blocked := design.keepouts.blockages):
        corners = list(blocked[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
        layout.add_collection(PolyCollection(corners, fc="none", ec="#b91c1c", hatch="///", label="blockage"))
    layout.plot(*position[netlist.kind == Kind.PORT].T, "k.", ms=2, clip_on=False, label="port")
    figure.legend(loc="outside lower left", ncols=5, frameon=False)
    extent = (0, canvas.width, 0, canvas.height)
    image = heat.imshow(found.congestion.max(axis=0), origin="lower", extent=extent, cmap="magma_r", vmin=0)
    figure.colorbar(image, cax=heat.inset_axes((1.03, 0, 0.04, 1)), label="routing demand / capacity")
    layout.set_title(f"wirelength {cost.wirelength:.3f}, density {cost.density:.3f}", fontsize=10)
    heat.set_title(f"congestion {cost.congestion:.3f}", fontsize=10)
    for axes in (layout, heat):
        axes.set(xlim=extent[:2], ylim=extent[2:], aspect="equal", xlabel="microns")
    figure.suptitle(f"{design.name}: proxy cost {cost.proxy:.3f}", parse_math=False)
    save_picture(figure, path)


def draw_curves(path: Path, title: str, curves: Mapping[str, Curve]) -> None:
    """Draw each labelled curve's mean costs, and its best proxy cost so far, against episodes."""
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    panels = figure.subplots(1, 4)
    for axes, name in zip(panels, ("wirelength", "density", "congestion", "best"), strict=True):
        for label, curve in curves.items():
            axes.plot(curve["episodes"], curve[name], ".-", ms=2, lw=1, label=label)
        axes.locator_params("x", nbins=4)
        axes.set(xlabel="episodes", title="best proxy cost" if name == "best" else f"mean {name}")
    if len(curves) > 1:
        figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=len(curves), frameon=False)
    figure.suptitle(title, parse_math=False)
    save_picture(figure, path)
