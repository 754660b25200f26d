"""A metric of a whole data set, such as macro-F1, as something to search on."""

import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from pstl_lightning.errors import InputError


class DatasetMetric:
    """A fitness that is known only once every sample's prediction is, such as macro-F1 or AUROC.

    The search first follows the module's own loss. It then shifts the outputs to improve the metric on
    held-out predictions, and keeps them as they were if no shift does.

    Example::

        f1 = DatasetMetric(MulticlassF1Score(6), lambda module, batch: (module(batch[0]), batch[1]))
        Trainer(max_epochs=25, callbacks=[ParameterSearch(fitness=f1)]).fit(module, train_loader)

    Args:
        metric: A torchmetrics metric, or a function ``(predictions, targets) -> float`` of two CPU tensors.
        outputs: ``(module, batch) -> (predictions, targets)``, for one batch.
        maximize: Whether higher is better. A torchmetrics metric usually knows.

    Raises:
        InputError: If it is not known whether higher is better.
    """

    def __init__(
        self,
        metric: Metric | Callable[[Tensor, Tensor], Any],
        outputs: Callable[[Any, Any], tuple[Tensor, Tensor]],
        maximize: bool | None = None,
    ) -> None:
        if isinstance(metric, type) or not callable(metric):
            raise InputError(
                f"metric is {metric!r}. Give an instance, such as MulticlassF1Score(6), or a function."
            )
        if isinstance(metric, Metric):
            # Recall at a fixed precision and its like do not say.
            known = (
                True
                if re.search("(Precision|Recall|ity)At", type(metric).__name__)
                else metric.higher_is_better
            )
            maximize, metric = known if maximize is None else maximize, metric.clone().cpu()
            metric.distributed_available_fn = _alone
        if maximize is None:
            raise InputError(
                "DatasetMetric cannot tell whether higher is better. Give maximize=True or False."
            )
        self.metric, self.outputs, self.maximize = metric, outputs, maximize

    def __call__(self, predictions: Tensor, targets: Tensor) -> float:
        """Return the metric of all these predictions."""
        with warnings.catch_warnings(action="ignore"):  # Such as that a candidate never predicts some class.
            if isinstance(self.metric, Metric):
                self.metric.reset()
                self.metric.update(predictions, targets)
                value = self.metric.compute()
            else:
                value = self.metric(predictions, targets)
        value = torch.as_tensor(
            value[0] if isinstance(value, tuple) else value, dtype=torch.float64
        )  # Some add their threshold.
        if value.numel() != 1:
            raise InputError(
                f"The metric gave {value.numel()} numbers. Make it give one, as average='macro' does."
            )
        return float(value)

    def gain(self, predictions: Tensor, targets: Tensor) -> float:
        """Return the metric with the sign that makes higher better. NaN is worst."""
        value = self(predictions, targets)
        return -math.inf if math.isnan(value) else value if self.maximize else -value


def _alone() -> bool:
    return False
