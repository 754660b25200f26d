"""What the user said about a table of labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pstl_lightning.errors import InputError


@dataclass(frozen=True)
class LabelOptions:
    """A DataModule's options of these names. None leaves a choice to the reader, and False turns it off."""

    label_column: str | Sequence[str] | None = None
    split_column: str | Literal[False] | None = None
    group: str | Literal[False] | None = None
    missing_labels: Sequence[str] | None = None
    as_classes: bool = False
    label_separator: str | None = None
    numbers: bool = False
    """No option, but whether the model is a regressor."""

    def __post_init__(self) -> None:
        if self.label_separator is None:
            return
        if not self.label_separator:
            raise InputError("label_separator is empty. Give what parts the labels in a cell, such as ';'.")
        if self.numbers:
            raise InputError("label_separator is for a classifier. Give a regressor a list as label_column.")
        if self.lists_columns:
            raise InputError("label_separator parts the cells of one column. Give only one as label_column.")

    @property
    def lists_columns(self) -> bool:
        return not isinstance(self.label_column, str | None) and len(self.label_column) > 1
