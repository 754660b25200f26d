"""Taps: a linear function of every layer's pooled inputs, added to a network's outputs.

Reading the earlier layers is Head2Toe's idea (Evci et al., 2022).
"""

from pstl_lightning.networks.taps.adding import add_taps, taps_of
from pstl_lightning.networks.taps.hooks import Taps
from pstl_lightning.networks.taps.layers import Site
from pstl_lightning.networks.taps.reading import Reading
from pstl_lightning.networks.taps.saving import is_tap, without_idle_taps
from pstl_lightning.networks.taps.weights import TAP_PARAMETERS

__all__ = [
    "TAP_PARAMETERS",
    "Reading",
    "Site",
    "Taps",
    "add_taps",
    "is_tap",
    "taps_of",
    "without_idle_taps",
]
