"""From a user's files to a design, and to its score."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.placement.clustering import cluster
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Bools, Design, Netlist, check_setting, make_canvas
from pstl_lightning.placement.io.bookshelf import read_bookshelf, read_pl
from pstl_lightning.placement.io.graphdef import read_graphdef
from pstl_lightning.placement.io.plc import read_plc
from pstl_lightning.placement.legality import illegal_because

_NETLISTS = (".pb.txt", ".pbtxt", ".aux")


def load_design(path: Path, plc: Path | None = None, canvas: Mapping[str, float] | None = None) -> Design:
    """Read a design, and cluster its standard cells if it has any.

    Args:
        path: A Circuit Training netlist, a Bookshelf ``.aux`` file, or a folder that holds one of them.
        plc: A ``.plc`` or ``.pl`` placement. A Circuit Training netlist needs a ``.plc`` for its canvas; by
            default that is the ``initial.plc``, or the only ``.plc``, beside it.
        canvas: Fields of ``Canvas`` that replace what the files say.
    """
    path = _netlist_file(path)
    settings: dict[str, float] = {}
    if _is(path, ".aux"):
        netlist, settings = read_bookshelf(path)
    else:
        netlist = read_graphdef(path)
        plc = plc or _plc_beside(path, needed=not {"width", "height"} <= set(canvas or ()))
    if plc and _is(plc, ".pl"):
        netlist = read_pl(plc, netlist)
        if not settings and (beside := _plc_beside(path, needed=False)):
            settings = read_plc(beside, netlist)[1]
    elif plc:
        netlist, header = read_plc(plc, netlist)
        settings |= header
    settings |= {name: check_setting(name, value, "canvas") for name, value in (canvas or {}).items()}
    area = make_canvas(settings, netlist, str(plc or path))
    _check_placed(netlist, netlist.fixed, plc or path)
    clustered, owner = cluster(netlist)
    return Design(_name(path), clustered, area, netlist, owner)


def score_files(netlist: Path, plc: Path) -> dict[str, float | bool]:
    """Return a placement's ``wirelength``, ``density``, ``congestion`` and ``proxy`` costs, and ``legal``."""
    design = load_design(Path(netlist), Path(plc))
    _check_placed(design.original, np.ones_like(design.original.fixed), plc)
    position = design.netlist.position
    return {**proxy_cost(design, position)._asdict(), "legal": illegal_because(design, position) is None}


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
