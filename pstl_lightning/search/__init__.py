"""Search strategies in plain torch. They know no trainer and no domain."""

from pstl_lightning.search.dataset_metric import DatasetMetric
from pstl_lightning.search.greedy.strategy import Greedy
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.readout import Readout
from pstl_lightning.search.strategy import Findings, Outcome, Search, Strategy
from pstl_lightning.search.subspace.strategy import Subspace

__all__ = [
    "DatasetMetric",
    "Findings",
    "Greedy",
    "Outcome",
    "Problem",
    "Readout",
    "Search",
    "Strategy",
    "Subspace",
]
