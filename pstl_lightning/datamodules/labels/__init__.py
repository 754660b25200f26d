"""What a table says about each sample: its class, its split and its group, whatever the samples are.

A column is chosen by an option, by a known name, or because no other fits. Otherwise the table is refused.
"""

from pstl_lightning.datamodules.labels.exports import read_label_table
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.rows import Labelling, Row, read_rows
from pstl_lightning.datamodules.labels.table import Column, LabelTable

__all__ = ["Column", "LabelOptions", "LabelTable", "Labelling", "Row", "read_label_table", "read_rows"]
