"""Modules that read texts."""
