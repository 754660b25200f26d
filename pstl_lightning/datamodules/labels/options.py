"""What the user said about a table of labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LabelOptions:
    """A DataModule's options of these names. None leaves a choice to the reader, and False turns it off."""

    label_column: str | Sequence[str] | None = None
    split_column: str | Literal[False] | None = None
    group: str | Literal[False] | None = None
    missing_labels: Sequence[str] | None = None
    as_classes: bool = False
