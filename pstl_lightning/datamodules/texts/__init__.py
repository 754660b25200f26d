"""Texts and their labels, from a table."""
