"""Seeded splits of any samples, on plain arrays. The samples of a group always share a role.

``by_class`` draws single samples in the classes' shares and then reunites their groups. ``by_group`` needs no
classes, and deals whole groups. Stored runs draw their splits again, so a seed must keep giving the same one.
"""
