"""The strategy that solves for a network's heads and taps, and its parts."""

from pstl_lightning.search.readout.rehearsal import Unsolvable
from pstl_lightning.search.readout.strategy import Readout

__all__ = ["Readout", "Unsolvable"]
