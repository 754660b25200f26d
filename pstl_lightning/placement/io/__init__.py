"""The file formats of netlists and placements, and the pictures."""
