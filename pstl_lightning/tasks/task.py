"""What a module asks of its task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from pstl_lightning.readout import Targets


class Answers(NamedTuple):
    """A network's outputs for some labelled samples, on the CPU."""

    outputs: Tensor
    """(samples, outputs)"""
    targets: Tensor
    """A row for each sample, in the task's own form."""
    names: Sequence[str]
    """Those of the outputs, and then any that only the samples have."""


class Task(nn.Module, ABC):
    """What a network's outputs mean. It has no parameters, and adds nothing to a ``state_dict``.

    Args:
        names: The name of each output.
        noun: What tables and pictures call the samples, in the plural.
    """

    metric: str
    """The name of the headline among the ``scores``."""
    mode: str
    """``max`` or ``min``: whether the headline should be high or low."""
    weights: Tensor | None
    """(outputs,): how much each counts in the loss, or None if all count alike."""

    def __init__(self, names: Sequence[str], noun: str) -> None:
        super().__init__()
        self.names = list(names)
        self.noun = noun
        self.register_buffer("weights", None, persistent=False)

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the (samples,) losses of (samples, outputs)."""

    @abstractmethod
    def readout_targets(self, targets: Tensor) -> Targets | None:
        """Return the targets in the form whose own loss is :meth:`loss`, or None if there is none."""

    @abstractmethod
    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the values to log, by name. A test has more of them than a validation."""

    @abstractmethod
    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Write the tables and pictures of a test to ``folder``, and return entries for ``results.json``."""

    @abstractmethod
    def columns(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return what ``predict`` writes for (samples, outputs)."""

    def weigh(self, read_targets: Callable[[], Tensor]) -> None:
        """Set ``weights``, if they depend on the training targets. Reading those can take a whole epoch."""

    def followed_metric(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the headline as a function of all outputs and targets, unless the loss already serves it."""
        return None

    def calibration(self, answers: Answers) -> float:
        """Return the factor on the outputs that makes their probabilities true, from unseen samples."""
        return 1.0

    def count_outputs(self, targets: Tensor) -> int:
        """Return how many outputs these targets call for. By default each column is one."""
        return targets.shape[1]

    def renumber(self, targets: Tensor, positions: Tensor) -> Tensor:
        """Return targets that refer to the outputs' names, given where each of the data's is among those.

        By default the data has the outputs' own names, in their order.
        """
        return targets
