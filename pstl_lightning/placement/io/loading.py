"""From a user's files to a design, and to its score."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.placement.clustering import cluster
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Bools, Design, Keepouts, Netlist, check_setting, make_canvas
from pstl_lightning.placement.io.bookshelf import read_bookshelf, read_pl
from pstl_lightning.placement.io.comments import Floorplan
from pstl_lightning.placement.io.graphdef import read_graphdef
from pstl_lightning.placement.io.plc import read_plc
from pstl_lightning.placement.legality import verdict

_NETLISTS = (".pb.txt", ".pbtxt", ".aux")


def load_design(
    path: Path,
    plc: Path | None = None,
    canvas: Mapping[str, float] | None = None,
    halo: float | None = None,
    unfix_macros: bool = False,
) -> Design:
    """Read a design, and cluster its standard cells if it has any.

    Example::

        design = load_design(Path("chips/ibm01"), halo=2.0)

    Args:
        path: A Circuit Training netlist, a Bookshelf ``.aux`` file, or a folder that holds one of them.
        plc: A ``.plc`` or ``.pl`` placement. For a Circuit Training netlist the default is the
            ``initial.plc``, or the only ``.plc``, beside it.
        canvas: Fields of ``Canvas`` that replace what the files say.
        halo: The least gap between hard macros, in place of the files'.
        unfix_macros: Whether fixed hard macros become movable.
    """
    path, given = _netlist_file(path), dict(canvas or {}) | ({} if halo is None else {"halo": halo})
    chosen = Floorplan({name: check_setting(name, value, "canvas") for name, value in given.items()})
    if _is(path, ".aux"):
        netlist, settings = read_bookshelf(path)
        floorplan = Floorplan(settings)
    else:
        netlist, floorplan = read_graphdef(path)
        if plc is None or _is(plc, ".pl"):
            has_size = {"width", "height"} <= (floorplan | chosen).settings.keys()
            if (beside := _plc_beside(path, needed=not has_size)) and plc:
                floorplan |= read_plc(beside, netlist)[1]
            plc = plc or beside
    if plc and _is(plc, ".pl"):
        netlist = read_pl(plc, netlist)
    elif plc:
        netlist, header = read_plc(plc, netlist)
        floorplan |= header
    if unfix_macros:
        netlist = replace(netlist, fixed=netlist.fixed & ~netlist.hard)
    floorplan |= chosen
    area = make_canvas(floorplan.settings, netlist, str(plc or path))
    keepouts = Keepouts(floorplan.settings.get("halo", 0.0), np.array(floorplan.blockages).reshape(-1, 5))
    _check_placed(netlist, netlist.fixed, plc or path)
    clustered, owner = cluster(netlist)
    return Design(_name(path), clustered, area, netlist, owner, keepouts)


def score_files(netlist: Path, plc: Path, halo: float | None = None) -> dict[str, float | bool | str]:
    """Return a placement's ``wirelength``, ``density``, ``congestion`` and ``proxy`` costs, and ``legal``.

    An illegal one also gets a ``reason``. Example: ``score_files("netlist.pb.txt", "best.plc")["proxy"]``.
    """
    design = load_design(Path(netlist), Path(plc), halo=halo)
    _check_placed(design.original, np.ones_like(design.original.fixed), plc)
    return {
        **proxy_cost(design, design.netlist.position)._asdict(),
        **verdict(design, design.original.position),
    }


def _check_placed(netlist: Netlist, needed: Bools, source: Path) -> None:
    if (missing := needed & np.isnan(netlist.position).any(axis=1)).any():
        raise InputError(f"{source} gives no position for {netlist.names[missing.argmax()]!r}. Add its line.")


def _is(path: Path, *suffixes: str) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def _netlist_file(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"{path} does not exist. Correct the path.")
    if not path.is_dir():
        if _is(path, ".plc", ".pl", ".nodes", ".nets", ".scl"):
            raise InputError(f"{path} is not a netlist. Give the netlist.pb.txt or the .aux file.")
        return path
    found = _files_in(path, *_NETLISTS)
    if len({file.name.removesuffix(".gz") for file in found}) != 1:
        held = ", ".join(file.name for file in found) or "no netlist"
        raise InputError(f"{path} holds {held}. Give the path of one netlist.pb.txt or .aux file.")
    return found[0]


def _plc_beside(netlist: Path, needed: bool) -> Path | None:
    found = _files_in(netlist.parent, ".plc")
    own = [file for file in found if file.name.split(".")[0] == netlist.name.split(".")[0]]
    found = own or [file for file in found if file.name.lower().startswith("initial.plc")] or found
    if len(found) == 1:
        return found[0]
    if needed or found:
        raise InputError(
            f"{netlist} needs one .plc file for its canvas, and {len(found)} lie beside it. Save it there as "
            "initial.plc, or name it with the plc option."
        )
    return None


def _files_in(folder: Path, *suffixes: str) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _is(file, *suffixes) and not file.name.startswith("."))


def _name(path: Path) -> str:
    """Name a design after its file, or after its folder if the file is just called ``netlist``."""
    name = path.name
    for suffix in (".gz", *_NETLISTS, ".txt"):
        name = name[: -len(suffix)] if name.lower().endswith(suffix) else name
    return (name if name.lower() not in ("netlist", "") else path.absolute().parent.name) or "design"
