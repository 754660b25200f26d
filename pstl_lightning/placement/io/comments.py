"""The floorplan that Circuit Training keeps in the comments of a ``.plc`` file or a netlist."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pstl_lightning.errors import InputError
from pstl_lightning.placement.design import Design, check_setting
from pstl_lightning.placement.io.text import number

# The labels on each line, and the setting that follows each.
_LINES = (
    {"Columns": "columns", "Rows": "rows"},
    {"Width": "width", "Height": "height"},
    {"Routes per micron, hor": "horizontal_routes", "ver": "vertical_routes"},
    {"Routes used by macros, hor": "horizontal_macro_routes", "ver": "vertical_macro_routes"},
    {"Smoothing factor": "smoothing"},
    {"Halo": "halo"},
)


@dataclass(frozen=True)
class Floorplan:
    """Fields of ``Canvas`` and the ``halo``, as far as a file gives them, and its blockages."""

    settings: dict[str, float] = field(default_factory=dict)
    blockages: tuple[tuple[float, ...], ...] = ()

    def __or__(self, later: "Floorplan") -> "Floorplan":
        """Later settings win, and no blockage is dropped."""
        blockages = tuple(dict.fromkeys(self.blockages + later.blockages))
        return Floorplan(self.settings | later.settings, blockages)


def read_comments(path: Path, text: str) -> Floorplan:
    settings, blockages, line, counted = dict[str, float](), [], 0, 0
    text = "\n" + text
    for found in re.finditer(r"\n[^\S\n]*+#([^\n]*)", text):
        line, counted = line + text.count("\n", counted, found.end()), found.end()
        where, comment = f"{path}, line {line}", " ".join(found[1].lstrip("#").split())
        label, _, rest = comment.partition(":")
        words = re.sub("[{},]", " ", rest).split()
        if label.strip().lower() == "blockage":
            blockages.append(_blockage([number(word, where) for word in words], where))
        elif label.strip().lower() == "fp bbox" and len(words) == 4:
            # Positions count from zero, wherever the box begins.
            for name, word in zip(("width", "height"), words[2:], strict=True):
                settings[name] = check_setting(name, number(word, where), where)
        for labels in _LINES:
            own_line = any(re.match(rf"{label} ?:", comment, re.I) for label in labels if label != "ver")
            for label, name in labels.items():
                if own_line and (value := re.search(rf"\b{label} ?: ?(\S*)", comment, re.I)):
                    settings[name] = check_setting(name, number(value[1].rstrip(","), where), where)
    return Floorplan(settings, tuple(blockages))


def _blockage(values: list[float], where: str) -> tuple[float, ...]:
    values = values + [1.0] * (len(values) == 4)
    if len(values) != 5 or values[0] > values[2] or values[1] > values[3] or not 0 <= values[4] <= 1:
        raise InputError(f"{where}: expected 'Blockage : left bottom right top rate', with a rate of 0 to 1.")
    return tuple(values)


def write_comments(design: Design) -> list[str]:
    settings = design.canvas._asdict() | ({"halo": design.keepouts.halo} if design.keepouts.halo else {})
    lines = [
        "# " + "  ".join(f"{label} : {settings[name]}" for label, name in labels.items())
        for labels in _LINES
        if settings.keys() >= set(labels.values())
    ]
    return lines + [f"# Blockage : {' '.join(map(str, box))}" for box in design.keepouts.blockages.tolist()]
