"""The search as a Lightning loop. This is the only file that touches Lightning's private API."""

import signal
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

from lightning_fabric.utilities.data import has_len
from pytorch_lightning import Trainer
from pytorch_lightning.loops.training_epoch_loop import _TrainingEpochLoop

from pstl_lightning.errors import InputError
from pstl_lightning.packages import package_of
from pstl_lightning.search.batches import Loader
from pstl_lightning.search.loaders import fixed_order, whole_loader
from pstl_lightning.search.origins import Origins

Generation = Callable[[], dict[str, Any]]
"""Runs a generation and logs it. It returns a step's outputs, with the fitness as the ``loss``."""
_LONGEST_STREAM = 10_000
"""The batches after which a loader without a length is taken to have no end."""


class SearchLoop(_TrainingEpochLoop):
    """Runs one generation in place of an epoch of gradient steps. To hooks it is an epoch of one batch.

    Example::

        Trainer(callbacks=[ParameterSearch()]).fit(module, loader)  # The callback installs the loop.
    """

    start: Callable[[], tuple[Generation, Any]]
    generation: Generation | None = None
    first_batch: Any = None
    origins: Origins | None = None
    """Which items of the data set the training samples are, once their loader has been asked for."""

    @classmethod
    def install(cls, trainer: Any) -> "SearchLoop":
        """Put a search loop into a Trainer of either ``pytorch_lightning`` or ``lightning.pytorch``."""
        old = trainer.fit_loop.epoch_loop
        loop = _loop_class(package_of(trainer))(trainer)
        # The old loop holds the validation loader that fit() was given, and the step limits.
        loop.__dict__.update(vars(old))
        trainer.fit_loop.epoch_loop = loop
        trainer.log_every_n_steps = min(trainer.log_every_n_steps, 1)
        return loop

    def runs_in(self, trainer: Any) -> bool:
        """Tell whether this is the Trainer's loop."""
        return trainer.fit_loop.epoch_loop is self

    def continue_from(self, generations: int, checkpoint: dict[str, Any]) -> None:
        """Count ``generations`` as done, wherever in an epoch the checkpoint was saved."""
        checkpoint.pop("loops", None)
        epochs, batches = self.trainer.fit_loop.epoch_progress, self.batch_progress
        for tracker in (epochs.total, epochs.current, batches.total, self._steps().total):
            vars(tracker).update(dict.fromkeys(vars(tracker), generations))
        self._batches_that_stepped = generations

    def _steps(self) -> Any:
        if self.trainer.lightning_module.automatic_optimization:
            return self.automatic_optimization.optim_progress.optimizer.step
        return self.manual_optimization.optim_step_progress

    def loader(self, seed: int, training: bool) -> Loader | None:
        """Return the Trainer's training or validation data, whole on every rank and in a fixed order."""
        trainer = self.trainer
        source = (trainer.fit_loop if training else self.val_loop)._data_source
        limit = trainer.limit_train_batches if training else trainer.limit_val_batches
        if not source.is_defined() or limit == 0:
            return None
        combine = import_module(f"{package_of(trainer).__name__}.utilities").CombinedLoader
        given = source.dataloader()
        if given is None or (isinstance(given, list | tuple) and not given):
            return None
        if not isinstance(given, combine):
            given = combine(given, "max_size_cycle" if training else "sequential")

        whole = isinstance(limit, float) and limit == 1 and len(given.flattened) == 1
        orders = [fixed_order(loader, seed, whole) for loader in given.flattened]
        if training:
            self.origins = Origins.of(given.flattened, orders)

        def load(copy: int) -> Iterator[Any]:
            combined = combine(given.iterables, given._mode)
            combined.flattened = [
                whole_loader(*pair, copy) for pair in zip(given.flattened, orders, strict=True)
            ]
            batches = iter(combined)
            share = None if limit == 1 or isinstance(limit, int) else max(1, int(len(combined) * limit))
            most = limit if isinstance(limit, int) else share
            # Not islice(batches): a CombinedLoader starts again whenever iter() is called on it.
            for count, (batch, _, index) in enumerate(islice(iter(lambda: next(batches, None), None), most)):
                if count == _LONGEST_STREAM and most is None and not all(map(has_len, given.flattened)):
                    option = "limit_train_batches" if training else "limit_val_batches"
                    raise InputError(
                        f"The search reads all its data first, and a stream shows no end. Set {option}."
                    )
                if batch is not None:
                    yield self._transferred(batch, index, training)

        return load

    def _transferred(self, batch: Any, index: int, training: bool) -> Any:
        trainer = self.trainer
        trainer.validating = not training  # the transfer hooks ask, to know whether to augment
        try:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=index)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=index)
        finally:
            trainer.training = True

    def begin(self, start: Callable[[], tuple[Generation, Any]]) -> None:
        """Take a function that returns the one that runs a generation, and a batch to show to hooks.

        It is called in the first epoch, since a module's step may need what that epoch's hooks set up.
        """
        self.start, self.generation = start, None
        self.trainer.fit_loop.max_batches = 1

    def step_arguments(self, batch: Any, index: int) -> list[Any]:
        """Return the arguments of the module's ``training_step``, which may not take the batch's index."""
        return list(self._build_kwargs(OrderedDict(), batch, index).values())

    def run(self, data_fetcher: Any) -> None:
        """Run a generation, then validate."""
        trainer, progress = self.trainer, self.batch_progress
        hooks = import_module(f"{package_of(trainer).__name__}.trainer.call")
        if trainer.world_size > 1:
            self._broadcast_sigterm_tensor()
        if self.generation is None:
            self.generation, self.first_batch = self.start()
        progress.reset_on_run()
        self.val_loop.batch_progress.total.reset()
        progress.is_last_batch = True
        progress.increment_ready()
        trainer._logger_connector.on_batch_start(self.first_batch)
        hooks._call_callback_hooks(trainer, "on_train_batch_start", self.first_batch, 0)
        answer = hooks._call_lightning_module_hook(trainer, "on_train_batch_start", self.first_batch, 0)
        hooks._call_strategy_hook(trainer, "on_train_batch_start", self.first_batch, 0)
        if answer == -1:  # Lightning's way to skip the rest of an epoch.
            progress.increment_processed()
            self.on_iteration_done()
            return
        progress.increment_started()

        trainer.lightning_module._current_fx_name = "training_step"  # what self.log checks
        with _interrupt_deferred(), trainer.profiler.profile("run_training_batch"):
            outputs = self.generation()
            self._steps().increment_ready()
            self._steps().increment_completed()
        trainer.lightning_module._current_fx_name = None

        progress.increment_processed()
        hooks._call_callback_hooks(trainer, "on_train_batch_end", outputs, self.first_batch, 0)
        hooks._call_lightning_module_hook(trainer, "on_train_batch_end", outputs, self.first_batch, 0)
        trainer._logger_connector.on_batch_end()
        progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()
        self.on_advance_end(data_fetcher)
        self.on_iteration_done()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return self._should_check_val_epoch() or (self.trainer.should_stop and self.trainer.enable_validation)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """Do nothing: no optimizer steps."""

    def teardown(self) -> None:
        """Let go of the search's caches."""
        self.__dict__.pop("start", None)
        self.generation = self.first_batch = None
        self._results.cpu()
        self.val_loop.teardown()


def start_next_epoch_afresh(trainer: Trainer) -> None:
    """Make a fit that was resumed between two epochs begin the next one like any other.

    Lightning would keep the iterator that it made before that epoch was seeded and given to the sampler.
    """
    loop = trainer.fit_loop
    if loop.restarted_on_epoch_end:  # Only with max_steps.
        loop.epoch_progress.increment_completed()
        loop.epoch_loop.restarting = False
        loop.epoch_loop.on_iteration_done()
    loop.on_iteration_done()


def coming_epoch(trainer: Any) -> int:
    """Return the epoch that runs next. Just after a resume, ``current_epoch`` is still the one before."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def training_loader(trainer: Trainer) -> Any:
    """Return the loader that ``fit`` was given, which the Trainer shows only after the ``setup`` hooks."""
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader


@cache
def _loop_class(package: ModuleType) -> type[SearchLoop]:
    """The two packages' loops are unrelated classes, so the same methods are put on the other's base."""
    if issubclass(SearchLoop, package.loops._TrainingEpochLoop):
        return SearchLoop
    if not package.__version__.startswith("2.6."):
        raise InputError(
            f"ParameterSearch needs lightning 2.6, not {package.__version__}. Install 'lightning==2.6.*'."
        )
    return type("SearchLoop", (package.loops._TrainingEpochLoop,), dict(vars(SearchLoop)))


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold a first Ctrl-C back until the generation is over. A second one abandons the generation."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, pressed = signal.getsignal(signal.SIGINT), []

    def hold(*_: object) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)
