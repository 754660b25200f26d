"""Parsing: the options, their files, and the objects that they describe."""
