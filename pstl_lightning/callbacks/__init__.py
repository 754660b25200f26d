"""Callbacks: the search, and what observes a run."""

from pstl_lightning.callbacks.parameter_search import ParameterSearch

__all__ = ["ParameterSearch"]
