"""Write a placement with its pictures, and sum up a run."""

from pathlib import Path
from statistics import fmean
from typing import Any

from pstl_lightning.files import write_csv
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Design, Floats
from pstl_lightning.placement.episode_log import CURVE, EpisodeLog
from pstl_lightning.placement.io.bookshelf import write_pl
from pstl_lightning.placement.io.pictures import draw_curves, draw_placement
from pstl_lightning.placement.io.plc import write_plc
from pstl_lightning.placement.legality import verdict


def write_placement(folder: Path, design: Design, position: Floats, log: EpisodeLog) -> dict[str, Any]:
    """Write ``<design>.plc``, ``.pl``, ``.png`` and the curves. Return the costs and the verdict."""
    write_plc(folder / f"{design.name}.plc", design, position)
    write_pl(folder / f"{design.name}.pl", design, position)
    draw_placement(folder / f"{design.name}.png", design, position)
    curve = dict(zip(CURVE, zip(*log.curve, strict=True), strict=True))
    write_csv(folder / f"{design.name}_episodes.csv", curve)
    draw_curves(folder / f"{design.name}_episodes.png", f"{design.name}, before polish", {"": curve})
    return {
        **proxy_cost(design, position)._asdict(),
        "before_polish": log.least,
        "episodes": len(log.played),
        **verdict(design, position[design.owner]),
    }


def summarise(designs: dict[str, dict[str, Any]], budget: int, rebuilt: list[str]) -> dict[str, Any]:
    """Return a run's entries for ``results.json``, from what ``write_placement`` gave for each design."""
    notes = [f"{name} is not legal: {it['reason']}." for name, it in designs.items() if not it["legal"]]
    notes += [
        f"{name} is rebuilt: its files are not the published ones, so published costs compare only roughly."
        for name in rebuilt
    ]
    proxy, before_polish, episodes = (
        fmean(found[name] for found in designs.values()) for name in ("proxy", "before_polish", "episodes")
    )
    if episodes > budget:
        notes.append(
            f"This method played more than its {budget} episodes. For equal budgets, raise model.episodes or "
            "shorten the search."
        )
    scores = {"test": proxy, "test_full": proxy, "before_polish": before_polish, "episodes": episodes}
    return {**scores, "designs": designs, "notes": notes}
