"""Pictures that carry names from users' files."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from pstl_lightning.files import atomic_write


def shortened(name: str, length: int = 24) -> str:
    """Return a name on one line, without its middle if it is long. Draw it with ``parse_math=False``."""
    name, half = " ".join(name.split()), length // 2
    return name if len(name) <= length else f"{name[:half]}…{name[1 - half :]}"


def save_picture(figure: Figure, path: Path) -> None:
    """Write a PNG. A letter that the font lacks is drawn as a box, which needs no warning."""
    with atomic_write(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(partial, format="png", dpi=100, pil_kwargs={"compress_level": 3})
