"""Whether training improved on the searched weights, sample by sample."""

from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule
from scipy.special import stdtrit
from torch import Tensor

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.readout.evidence import worse_beyond_noise
from pstl_lightning.search import DatasetMetric, Outcome, Problem, Search, Strategy
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.validation import validation_batches
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.data import for_trainer
from pstl_lightning.transfer.trainers import scoring_trainer

_CONFIDENCE = 0.975
"""One-sided. It is strict because the same samples chose the trained epoch and rate."""


def improves(trained: Tensor, searched: Tensor) -> bool:
    """Tell whether a paired t test finds the ``trained`` fitness lower."""
    known = searched.isfinite()
    sure = float(stdtrit(int(known.sum()) - 1, _CONFIDENCE))
    return worse_beyond_noise(searched[known], trained[known], sure=sure)


def validation_fitness(config: Config, module: LightningModule, data: LightningDataModule) -> Tensor | None:
    """Return the search's fitness for each validation sample, if it has one. It uses ``module`` up."""
    fitness = config.search_options().get("fitness")
    if fitness is None or isinstance(fitness, DatasetMetric):
        own = overridden(module_hooks(module).search_fitness)
        fitness = (lambda _, batch: own(batch)) if own else None
    measure = _Measure()
    search = ParameterSearch(measure, fitness=fitness)
    trainer = scoring_trainer(config, callbacks=[search], max_epochs=1, limit_train_batches=1)
    trainer.fit(module, datamodule=for_trainer(data, trainer))
    return measure.values


class _Measure(Strategy, Search):
    """A search that changes nothing, so that the fitness is found just as a search finds it."""

    generations, checks_batches = 1, True
    values: Tensor | None = None

    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> Search:
        parts = [SampleFitness(problem)(batch) for batch in validation_batches(problem, needed=False) or ()]
        # A batch's one number comes as a view that repeats it.
        if sum(map(len, parts)) > 1 and all(len(part) == 1 or part.stride(0) for part in parts):
            self.values = torch.cat(parts).float().cpu()
        return self

    def advance(self, generation: int) -> Outcome:
        return Outcome(0.0, "", candidates=0)
