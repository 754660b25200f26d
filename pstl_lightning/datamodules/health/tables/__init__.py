"""Readers for a cohort's tables. They import neither torch nor Lightning."""
