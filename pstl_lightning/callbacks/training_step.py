"""An unchanged module's ``training_step``, run many times without the side effects of training."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_utilities.core.overrides import is_overridden
from pytorch_lightning import LightningModule
from torch import Tensor
from torchmetrics import Metric

from pstl_lightning.loop import SearchLoop
from pstl_lightning.search import Problem, Search
from pstl_lightning.search.sandbox import shadowed


class TrainingStep:
    """Calls ``training_step`` for its loss, and once a generation for what it logs."""

    def __init__(self, module: LightningModule, loop: SearchLoop) -> None:
        self._module, self._loop = module, loop
        self._metrics = [child for child in module.modules() if isinstance(child, Metric)]
        base = next(kind for kind in type(module).__mro__ if kind.__name__ == "LightningModule")
        self.collects_outputs = is_overridden("on_train_epoch_end", module, base)
        """Whether the module may rely on its step having run in every epoch."""
        self._logged: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self._logs = False
        self._backward: list[Tensor] = []
        self._report: list[tuple[tuple[Any, ...], dict[str, Any]]] | None = None

    def __call__(self, batch: Any, index: int) -> Any:
        """Return the loss that the step returns or, under manual optimization, would backpropagate."""
        self._logged, self._backward = [], []
        output = self._module.training_step(*self._loop.step_arguments(batch, index))
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return sum(self._backward[1:], self._backward[0]) if loss is None and self._backward else loss

    def _note_log(self, *args: Any, **kwargs: Any) -> None:
        self._logged.append((args, kwargs))
        self._logs = True

    def _note_loss(self, loss: Tensor, *_: Any, **__: Any) -> None:
        self._backward.append(loss)

    @contextmanager
    def _intercepted(self) -> Iterator[None]:
        trainer = self._loop.trainer
        with ExitStack() as stack:
            # A manual step calls these itself. A gradient scaler or a finite schedule would raise.
            stack.enter_context(shadowed(trainer.strategy, optimizer_step=lambda _, step, *__, **___: step()))
            for config in trainer.lr_scheduler_configs:
                stack.enter_context(shadowed(config.scheduler, step=lambda *_, **__: None))
            for child in self._module.modules():
                if hasattr(child, "manual_backward"):
                    stack.enter_context(shadowed(child, log=self._note_log, manual_backward=self._note_loss))
            yield

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Keep candidates out of the logs, the metrics and the lists in which a module collects outputs."""
        lists = [(value, len(value)) for value in vars(self._module).values() if type(value) is list]
        counts = [metric.update_count for metric in self._metrics]
        try:
            with self._intercepted():
                yield
        finally:
            self._logged = []
            for value, length in lists:
                del value[length:]
            for metric, count in zip(self._metrics, counts, strict=True):
                if metric.update_count != count:  # others may hold a best value of all epochs
                    metric.reset()

    def log_epoch(self, problem: Problem, search: Search, changed: bool) -> None:
        """Log what an epoch of the step logs with the current weights. Unless they changed, it is known."""
        stale = self._logs and (self._report is None or changed)
        if stale or self.collects_outputs or self._metrics:
            self._report = []
            with problem.scoring(), self._intercepted():
                for batch in search.epoch(problem):
                    with (
                        problem.sandbox.isolated(batch) as data,
                        self._loop.trainer.precision_plugin.train_step_context(),
                    ):
                        self(data, batch.index)
                    for args, kwargs in self._logged:
                        self._report.append(
                            (args, kwargs | {"batch_size": kwargs.get("batch_size") or batch.size})
                        )
        for args, kwargs in self._report or ():
            self._module.log(*args, **kwargs)
