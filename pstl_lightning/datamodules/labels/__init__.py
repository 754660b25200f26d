"""What a table says about each sample: its class, labels or numbers, its split and its group.

A column is chosen by an option, by a known name, or because no other fits. Otherwise the table is refused.
"""

from pstl_lightning.datamodules.labels.encoding import encode_labels, require_fitting
from pstl_lightning.datamodules.labels.exports import read_label_table
from pstl_lightning.datamodules.labels.options import LabelOptions
from pstl_lightning.datamodules.labels.rows import Labelling, Row, read_rows
from pstl_lightning.datamodules.labels.table import Column, LabelTable

__all__ = [
    "Column",
    "LabelOptions",
    "LabelTable",
    "Labelling",
    "Row",
    "encode_labels",
    "read_label_table",
    "read_rows",
    "require_fitting",
]
