"""What a module may ask of this package's data sets of labelled samples."""

from abc import ABC, abstractmethod
from typing import TypeVar

from torch import Tensor
from torch.utils.data import Dataset

Item = TypeVar("Item")


class LabelledDataset(Dataset[Item], ABC):
    """A data set that knows its targets without reading its inputs. Every rank scores all of it."""

    classes: list[str]
    """The names that the targets stand for."""

    @property
    @abstractmethod
    def targets(self) -> Tensor:
        """Every item's target, in order."""

    @abstractmethod
    def same_samples(self, other: object) -> bool:
        """Tell whether ``other`` is known to hold these very samples, in this order."""
