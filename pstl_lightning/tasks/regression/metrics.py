"""The metrics beside the absolute error. Each takes one target's predicted and true values, as (samples,)."""

from collections.abc import Callable

import numpy as np
from scipy.stats import rankdata

from pstl_lightning.tasks.regression.pictures import Doubles


def rmse(predicted: Doubles, true: Doubles) -> float:
    return float(np.sqrt(np.square(predicted - true).mean()))


def r2(predicted: Doubles, true: Doubles) -> float:
    """Return the share of the variance that is explained, or 0 if there is none."""
    return 1 - rmse(predicted, true) ** 2 / float(true.var()) if np.ptp(true) else 0.0


def pearson(predicted: Doubles, true: Doubles) -> float:
    """Return the correlation, or 0 if either does not vary."""
    return float(np.corrcoef(predicted, true)[0, 1]) if np.ptp(predicted) and np.ptp(true) else 0.0


def spearman(predicted: Doubles, true: Doubles) -> float:
    return pearson(rankdata(predicted), rankdata(true))


METRICS: dict[str, Callable[[Doubles, Doubles], float]] = {
    metric.__name__: metric for metric in (rmse, r2, pearson, spearman)
}
