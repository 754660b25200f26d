"""The callback that turns a ``Trainer.fit`` into a search."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from pstl_lightning.callbacks.refusals import check_step, check_trainer, explaining, without_collectives
from pstl_lightning.callbacks.training_step import TrainingStep
from pstl_lightning.contracts import module_hooks, overridden
from pstl_lightning.errors import InputError, require_at_least
from pstl_lightning.loop import Generation, SearchLoop
from pstl_lightning.packages import EitherCallback
from pstl_lightning.readout import Evidence
from pstl_lightning.search import Problem, Strategy, Subspace
from pstl_lightning.search.batches import map_tensors
from pstl_lightning.search.dataset_metric import DatasetMetric
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.metric_search import Objective
from pstl_lightning.search.parameters import select_parameters
from pstl_lightning.search.progress import Progress


class ParameterSearch(EitherCallback):
    """Search a module's weights with forward passes, in place of gradient steps.

    A generation is one epoch and one global step, so the Trainer's ``max_epochs`` limits their number.
    The fit stops sooner once nothing improves.

    Example::

        Trainer(max_epochs=50, callbacks=[ParameterSearch(Greedy())]).fit(module, train_loader)

    Args:
        strategy: How to search. The default is ``Subspace()``.
        parameters: Which parameters to search: shell-style patterns such as ``head.*``, or submodules'
            names. All that match are searched. By default the strategy chooses, and leaves embeddings out.
            Frozen parameters are always left alone.
        fitness: ``(module, batch) -> Tensor``, one number or one per sample; lower is better. It needs no
            gradient, but must depend on the weights and the batch alone. The default is the module's
            ``search_fitness(batch)`` if it has one, and otherwise its training loss in eval mode. A
            ``DatasetMetric`` starts from that default, and then follows a metric of the whole data set.
        seed: Decides every random choice of the search.
        incremental: Reuse cached activations where that is safe. False scores every candidate by a whole
            forward pass, and finds the same winners.
        cache_mb: The most memory, in MiB, for cached batches and activations. More data is streamed.

    Raises:
        InputError: From ``fit``, if a pattern matches no parameter, a checkpoint is of another search, or
            the Trainer or the step has something that a search cannot honour.
    """

    def __init__(
        self,
        strategy: Strategy | None = None,
        *,
        parameters: str | list[str] | None = None,
        fitness: Callable[[Any, Any], Tensor] | DatasetMetric | None = None,
        seed: int = 0,
        incremental: bool = True,
        cache_mb: int = 1024,
    ) -> None:
        require_at_least(0, cache_mb=cache_mb)
        if not isinstance(strategy, Strategy | None):
            raise InputError(f"strategy is {strategy!r}. Give an instance, such as Greedy() or Subspace().")
        self.strategy = strategy or Subspace()
        self.parameters, self.fitness, self.seed = parameters, fitness, seed
        self.incremental, self.cache_mb = incremental, cache_mb
        self._progress = Progress(self.strategy, seed)
        self._loop: SearchLoop | None = None
        self._thawed: list[Tensor] = []

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict per ``generation``: ``fitness``, ``mutation``, ``candidates`` and any ``val_fitness``."""
        return self._progress.history

    @property
    def evidence(self) -> Evidence | None:
        """After a readout, each training sample's outputs from a fit that saw neither it nor its group."""
        return self._progress.evidence

    def summary(self) -> dict[str, Any]:
        """Return ``credit``, ``candidates``, ``changed`` (per tensor), ``rebuilt`` and ``notes``."""
        return self._progress.summary()

    def check(self, module: LightningModule) -> None:
        """Raise ``InputError`` now if the search would find nothing to change in ``module``."""
        select_parameters(module, self._patterns(module))

    def _patterns(self, module: LightningModule) -> str | list[str] | None:
        return module_hooks(module).search_parameters if self.parameters is None else self.parameters

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Install the search loop."""
        if stage != "fit":
            return
        check_trainer(trainer)
        if not (self._loop and self._loop.runs_in(trainer)):
            self._loop, self._progress = SearchLoop.install(trainer), Progress(self.strategy, self.seed)
        # Optimizers and DDP refuse a module that is frozen throughout, as one with taps may well be.
        if not any(parameter.requires_grad for parameter in pl_module.parameters()):
            self._thawed = [p for name, p in pl_module.named_parameters() if name.endswith("tap_gain")]
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the patterns, now that the module has built its network."""
        self.check(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Hand the search to the loop."""
        assert self._loop is not None
        while self._thawed:
            self._thawed.pop().requires_grad_(False)
        trainer.should_stop |= self._progress.finished
        self._loop.begin(partial(self._start, self._loop, trainer, pl_module))

    def _start(
        self, loop: SearchLoop, trainer: Trainer, pl_module: LightningModule
    ) -> tuple[Generation, Any]:
        train = loop.loader(self.seed, training=True)
        assert train is not None
        step, own = TrainingStep(pl_module, loop), overridden(module_hooks(pl_module).search_fitness)
        chosen = module_hooks(pl_module).search_metric() if self.fitness is None else self.fitness
        metric, given = (chosen, None) if isinstance(chosen, DatasetMetric) else (None, chosen)
        if by_step := given is None and own is None:
            check_step(pl_module)

        def fitness(batch: Any, index: int) -> Any:
            with without_collectives(), trainer.precision_plugin.train_step_context():
                if given is not None:
                    return given(pl_module, batch)
                return step(batch, index) if own is None else own(batch)

        def outputs(batch: Any) -> tuple[Tensor, Tensor]:
            assert metric is not None
            with trainer.precision_plugin.train_step_context():
                return metric.outputs(pl_module, batch)

        validation = loop.loader(self.seed, training=False)
        with step.muted():
            problem = Problem(
                pl_module,
                fitness,
                train,
                validation,
                parameters=self._patterns(pl_module),
                exhaustive=self.parameters is not None,
                seed=self.seed,
                incremental=self.incremental,
                cache_bytes=self.cache_mb * 2**20,
                ranks=Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device),
                targets=overridden(module_hooks(pl_module).search_targets) if given is None else None,
                origins=loop.origins,
            )
            with problem.scoring(), explaining(pl_module, lambda: problem.fitness(problem.train.first)):
                self._progress.start(problem, Objective(metric, outputs) if metric else None)

        def generation() -> dict[str, Any]:
            with step.muted():
                outcome = self._progress.advance(may_drift=by_step)
            if by_step or (own is None and step.collects_outputs):
                step.log_epoch(problem, self._progress.search, changed=bool(outcome.mutation))
            pl_module.log("fitness", outcome.fitness, prog_bar=True, batch_size=1)
            if outcome.val_fitness is not None:
                pl_module.log("val_fitness", outcome.val_fitness, prog_bar=True, batch_size=1)
            if outcome.metric is not None:
                pl_module.log("held_out_metric", outcome.metric, prog_bar=True, batch_size=1)
            trainer.should_stop |= self._progress.finished
            extras = step.extras(problem) if own is None else {}
            return extras | {"loss": torch.tensor(outcome.fitness)}

        with problem.scoring():
            return generation, map_tensors(Tensor.clone, problem.train.first.data)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Free the caches."""
        self._progress.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Free the caches. The state is that of the last whole generation."""
        self._progress.stop()

    def state_dict(self) -> dict[str, Any]:
        """Return the search's state, as tensors and primitives."""
        return self._progress.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Continue the checkpoint's search, or start one from its weights if it holds none."""
        if trainer.state.fn != "fit" or self._loop is None:
            return
        self._progress = Progress(self.strategy, self.seed)
        if state := checkpoint.get("callbacks", {}).get(self.state_key):
            self._progress.load_state_dict(state)
        self._loop.continue_from(len(self.history), checkpoint)
