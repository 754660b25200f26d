"""``compare`` as one Python call."""

import inspect
import json
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import Trainer

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.errors import InputError
from pstl_lightning.search import Strategy
from pstl_lightning.search.randomness import borrowed_streams
from pstl_lightning.transfer import experiment
from pstl_lightning.transfer.config.called import CalledConfig
from pstl_lightning.transfer.config.options import blame
from pstl_lightning.transfer.console import console


def compare(
    module: Callable[[], Any],
    datamodule: Any,
    *,
    source: Any = None,
    seeds: int = 3,
    methods: Sequence[str] | None = None,
    output: str | Path | None = None,
    resume: bool = False,
    seed: int = 0,
    jobs: int | None = 1,
    metric: str | None = None,
    mode: Literal["max", "min"] | None = None,
    monitor: str | None = None,
    monitor_mode: Literal["max", "min"] | None = None,
    patience: int | None = None,
    rate_factors: Sequence[float] | None = None,
    trainer: Mapping[str, Any] | None = None,
    stages: Mapping[str, Mapping[str, Any]] | None = None,
    strategy: Strategy | None = None,
    **search_options: Any,
) -> dict[str, Any]:
    """Tell whether the search beats fine-tuning on your module: print a table, and write a run folder.

    Example::

        results = compare(Mine, datamodule, seeds=3, methods=["finetune", "search"], output="runs/mine")

    Args:
        module: A function of no arguments, such as a class, that builds a LightningModule of either
            Lightning package; or a module to copy. Its weights are the source unless ``source`` is given.
        datamodule: The target's LightningDataModule, or a function that builds it anew for each seed.
        source: The same for data to train on first, or the path of a checkpoint or safetensors file.
        seeds: How many seeds to run.
        methods: Any of ``scratch``, ``zero_shot``, ``finetune``, ``linear_probe``, ``lp_ft``, ``search``
            and ``pstl``. Default: all.
        output: The run folder. Default: a new one under ``runs/``.
        resume: Continue the run in ``output``, or add seeds to it.
        seed: The first seed.
        jobs: How many methods to run at once, on a core each. None is 1.
        metric: The value, logged by ``test_step``, to compare by. Default: an accuracy, or else a loss.
        mode: Whether that should be high or low. Default: its ``higher_is_better``, or its name.
        monitor: The value, logged in validation, that picks the epoch and the learning rate. Default: a
            loss, or else an accuracy.
        monitor_mode: Whether that should be high or low. Default: its ``higher_is_better``, or its name.
        patience: Stop training after this many validations without a gain. Default: 20.
        rate_factors: The multiples of the module's learning rates to try. Default: powers of 4.
        trainer: Arguments for every Trainer, such as ``{"max_epochs": 10}``.
        stages: Trainer arguments for ``source``, ``search`` or ``target`` alone.
        strategy: How to search. Default: ``Subspace()``.
        search_options: Further arguments of ``ParameterSearch``, such as ``fitness``.

    Returns:
        What ``results.json`` holds: ``metric``, ``mode`` and a list ``runs``.

    Raises:
        InputError: If an argument is wrong, or the weights are not finite.
    """
    known = inspect.signature(ParameterSearch).parameters
    for name in sorted(search_options.keys() - known.keys()):
        in_trainer = name in inspect.signature(Trainer).parameters
        remedy = f"Give trainer={{{name!r}: ...}}." if in_trainer else "See help(compare)."
        raise InputError(f"compare takes no {name}. {remedy}")
    with blame("compare"):
        strategy = ParameterSearch(strategy, **search_options).strategy
    is_file = isinstance(source, str | os.PathLike)
    objects = {"model": module, "data": datamodule, "source": None if is_file else source, "search": strategy}
    objects |= {"search_options": search_options, "trainer": trainer or {}, "stages": stages or {}}
    options = {
        "seed_everything": seed,
        "seeds": seeds,
        "jobs": jobs,
        "methods": [methods] if isinstance(methods, str) else methods,
        "source_weights": os.fspath(source) if is_file else None,
        "output": output,
        "resume": resume,
        "metric": metric,
        "mode": mode,
        "monitor": monitor,
        "monitor_mode": monitor_mode,
        "patience": patience,
        "rate_factors": rate_factors,
    }
    with console(), _as_a_guest():
        folder = experiment.run(CalledConfig(objects, options))
    assert folder is not None
    results: dict[str, Any] = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    return results


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Leave the caller's seed and random numbers as they were, and let Ctrl-C be what it is elsewhere."""
    before = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    try:
        with borrowed_streams(torch.device("cpu")):
            yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
