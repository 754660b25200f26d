"""Chip placement."""

from pstl_lightning.modules.macro_placer.module import MacroPlacer

__all__ = ["MacroPlacer"]
