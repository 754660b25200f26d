"""What a module asks of its task."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from pstl_lightning.errors import InputError
from pstl_lightning.readout import Targets

Kind = Literal["multiclass", "multilabel", "regression"]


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

    kind: Kind
    output_name = "logits"
    """What an exported model calls its outputs."""
    metric: str
    """The name of the headline among the ``scores``."""
    mode: str
    """``max`` or ``min``: whether the headline should be high or low."""
    weights: Tensor | None
    """How much each output counts in the loss, or None if all count alike."""

    def __init__(self, names: Sequence[str], noun: str) -> None:
        super().__init__()
        self.names = list(names)
        self.noun = noun
        self.register_buffer("weights", None, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        """Turn what the network's head gives into the outputs that every other method takes."""
        return outputs

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the (samples,) losses of (samples, outputs)."""

    @abstractmethod
    def readout_targets(self, targets: Tensor) -> Targets | None:
        """Return the targets for the head, in the form whose own loss is :meth:`loss`, if there is one."""

    @abstractmethod
    def scores(self, answers: Answers, testing: bool) -> dict[str, Tensor]:
        """Return the values to log, by name. A test has more of them than a validation."""

    @abstractmethod
    def report(self, answers: Answers, folder: Path) -> dict[str, Any]:
        """Write the tables and pictures of a test to ``folder``, and return entries for ``results.json``."""

    @abstractmethod
    def columns(self, outputs: Tensor) -> dict[str, list[Any]]:
        """Return what ``predict`` writes for (samples, outputs)."""

    def learn(self, read_targets: Callable[[], Tensor]) -> None:
        """Take from the training targets whatever the loss needs. Reading them can take a whole epoch."""

    def starting_outputs(self) -> Tensor | None:
        """Return the bias that each new output should start with, if 0 would be far off."""
        return None

    def followed_metric(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the headline as a function of all outputs and targets, unless the loss already serves it."""
        return None

    def calibration(self, answers: Answers) -> float:
        """Return the factor on the outputs that makes their probabilities true, from unseen samples."""
        return 1.0

    def decide(self, answers: Answers) -> None:
        """Learn how to turn outputs into answers, from the calibrated outputs for unseen samples."""

    def count_outputs(self, targets: Tensor) -> int:
        """Return how many outputs these targets call for. By default each column is one."""
        return targets.shape[1]

    def renumber(self, targets: Tensor, positions: Tensor, count: int) -> Tensor:
        """Return targets that refer to ``count`` names, given where each of the data's is among those.

        By default the data has the outputs' own names, in their order.
        """
        return targets

    def can_keep(self, before: "Task") -> bool:
        """Tell whether outputs that were trained for the task ``before`` mean anything in this one."""
        return before.kind != "regression"

    def keep_outputs(self, rows: Sequence[int | None]) -> None:
        """Follow the network, whose output ``i`` is now its former ``rows[i]``, or new where that is None."""

    def state(self) -> dict[str, list[float]]:
        """Return what must travel with the weights: lists of a number for each output."""
        return {}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take what ``state`` or ``metadata`` returned, once the outputs have their names."""

    def metadata(self) -> dict[str, str]:
        """Return what an exported file says about its outputs."""
        lists = {"classes": self.names, **self.state()}
        return {"task": self.kind} | {key: json.dumps(values) for key, values in lists.items()}


def stored_numbers(state: Mapping[str, Any], key: str, count: int) -> list[float]:
    """Return the list under ``key``, which metadata holds as JSON."""
    try:
        stored = state[key]
        values = [float(value) for value in (json.loads(stored) if isinstance(stored, str) else stored)]
    except (KeyError, TypeError, ValueError):
        values = []
    if len(values) != count or not all(map(math.isfinite, values)):
        raise InputError(
            f"The weights' {key!r} is not a list of {count} numbers. Give the file as it was saved."
        )
    return values


def with_columns(first: dict[str, list[Any]], more: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Join columns. Users' names may be ours too, such as ``file``, and then get an underscore."""
    columns = dict(first)
    for name, values in more.items():
        free = name
        while free in columns or (free != name and free in more):
            free += "_"
        columns[free] = values
    return columns
