"""The default strategy, and its parts."""

from pstl_lightning.search.subspace.strategy import Subspace

__all__ = ["Subspace"]
