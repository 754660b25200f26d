"""Chip placement without Lightning: netlists, the proxy cost, placers and the environment."""

from pstl_lightning.placement.io.loading import load_design, score_files

__all__ = ["load_design", "score_files"]
