"""What a loader's targets are, and a network's answers to them."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.datamodules.class_names import describe_matches, match_classes, merge_classes
from pstl_lightning.datamodules.supervised.dataset import ByLength, NetworkInputs, SplitDataset
from pstl_lightning.tasks.task import Answers, Kind, Task

log = logging.getLogger(__name__)


class Scorecard:
    """Collect one pass over a loader. If its data set is one of ours, its targets are matched by name."""

    def __init__(self, task: Task, loader: Any) -> None:
        self.task = task
        self.dataset = labelled_dataset(loader)
        wanted = task.names if self.dataset is None else self.dataset.classes
        log_matches(wanted, task.names)
        self._names, positions = merge_classes(task.names, wanted)
        self._positions = torch.tensor(positions)
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    @property
    def samples(self) -> int:
        return sum(map(len, self._targets))

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        self._outputs.append(outputs.cpu())
        self._targets.append(targets.cpu())

    def answers(self) -> Answers:
        targets = self.task.renumber(torch.cat(self._targets), self._positions, len(self._names))
        return Answers(torch.cat(self._outputs), targets, self._names)

    def covers(self, loader: Any) -> bool:
        """Tell whether this pass was over all the samples of ``loader``, and no others."""
        dataset = labelled_dataset(loader)
        return (
            dataset is not None
            and dataset.same_samples(self.dataset)
            and self.samples == len(dataset.targets)
        )


def outputs_of(model: nn.Module, inputs: NetworkInputs | ByLength) -> Tensor:
    """Run ``model`` on a batch's inputs. Those in a dict are passed by name."""
    if isinstance(inputs, ByLength):
        return torch.cat([outputs_of(model, batch) for batch in inputs.batches])[inputs.places]
    outputs: Tensor = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    return outputs


def labelled_dataset(loader: Any) -> SplitDataset[Any] | None:
    """Return a loader's data set, if it is one of this package's."""
    dataset = getattr(loader, "dataset", None)
    return dataset if isinstance(dataset, SplitDataset) else None


def targets_of(loader: Any) -> Tensor:
    """Return every sample's target. Only another package's data set is read for that."""
    dataset = labelled_dataset(loader)
    return torch.cat([batch[1] for batch in loader]) if dataset is None else dataset.targets


def kind_of(loader: Any) -> Kind | None:
    """Return the task that a loader's labels set. Another package's data set does not say."""
    dataset = labelled_dataset(loader)
    return None if dataset is None else dataset.samples.kind


def names_of(loader: Any, task: Task) -> list[str]:
    """Return the names in the data set's ``classes``, or else number the outputs that its targets need."""
    names = getattr(getattr(loader, "dataset", None), "classes", None)
    if names is None:
        names = range(task.count_outputs(targets_of(loader)))
    return [str(name) for name in names]


def log_matches(wanted: Sequence[str], known: Sequence[str]) -> None:
    """Say which of the data's names a network's outputs have, unless the two are the same."""
    if known and list(wanted) != list(known):
        matches = describe_matches(wanted, known, match_classes(wanted, known))
        log.info(f"Classes, against the {len(known)} outputs of the weights: {matches}.")
