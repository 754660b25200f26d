"""Labelled samples of any kind: their split, its state and the loaders."""
