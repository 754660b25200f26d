"""Callbacks: the search, and what observes a run."""
