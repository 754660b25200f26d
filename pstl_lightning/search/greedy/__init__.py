"""The thesis's strategy, and its fast scoring."""

from pstl_lightning.search.greedy.strategy import Greedy

__all__ = ["Greedy"]
