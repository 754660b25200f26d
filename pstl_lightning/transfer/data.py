"""A seed's DataModules, set up once so that every stage and method gets the same splits."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, cast

from pytorch_lightning import LightningDataModule, Trainer, seed_everything
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from pstl_lightning.contracts import data_hooks, overridden
from pstl_lightning.datamodules.samplers import EvaluationSampler
from pstl_lightning.errors import InputError
from pstl_lightning.packages import defines, package_of
from pstl_lightning.transfer.config.options import Config

log = logging.getLogger(__name__)

Pair = tuple[LightningDataModule | None, LightningDataModule]


def load_data(
    config: Config,
    seed: int,
    trainer: Trainer,
    stages: Sequence[str],
    with_source: bool,
    on_built: Callable[[str, Any], None] | None = None,
) -> Pair:
    """Return the source, if it is to be trained on, and the target, set up for Lightning's ``stages``.

    ``on_built`` gets each section's name and DataModule, before that is paired or set up.
    """

    def build(section: str) -> Any:
        seed_everything(seed, workers=True, verbose=False)
        data = config.build(section)
        if on_built:
            on_built(section, data)
        data.trainer = trainer
        data_hooks(data).read_for(config.model_class)
        return data

    def load(paired: bool) -> Pair:
        target = build("data")
        pair_with = overridden(data_hooks(target).pair_with) if paired else None
        source = build("source") if with_source or pair_with else None
        if pair_with and source is not None:
            pair_with(source)
        if with_source:
            _set_up(source, seed, ["fit"])
        _set_up(target, seed, stages)
        return source if with_source else None, target

    paired = bool(config.options.get("source"))
    try:
        return load(paired)
    except InputError as error:
        if not (paired and (config.options.source_weights or config.options.get("ckpt_path"))):
            raise
        # Whoever has trained weights need not have the source's data.
        pair = load(paired=False)
        log.warning("The target is split without regard to the source, which cannot be read: %s", error)
        return pair


def _set_up(data: Any, seed: int, stages: Sequence[str]) -> None:
    data.prepare_data()
    for stage in stages:
        # A DataModule that splits at random in every call of setup must split alike each time.
        seed_everything(seed, workers=True, verbose=False)
        data.setup(stage)


def for_trainer(data: LightningDataModule, trainer: Trainer, full_test: bool = False) -> LightningDataModule:
    """Return a stand-in for a shallow copy of ``data``, which a Trainer will neither set up nor tear down."""
    own = copy.copy(data)
    own.trainer = trainer
    loaders = {"test_dataloader": data_hooks(own).full_test_dataloader} if full_test else {}
    if trainer.world_size > 1 and defines(own, "val_dataloader"):
        loaders["val_dataloader"] = partial(_unsharded, own.val_dataloader)
    if defines(own, "predict_dataloader"):
        loaders["predict_dataloader"] = partial(_unsharded, own.predict_dataloader)
    return cast(LightningDataModule, _ReadyData(own, loaders, package_of(trainer).LightningDataModule))


class _ReadyData:
    """A proxy with ``loaders`` of its own. Hooks, state and attributes are the DataModule's.

    It passes for a ``base``, the DataModule of the Trainer's package, whichever package ``data`` is from.
    """

    def __init__(self, data: LightningDataModule, loaders: dict[str, Any], base: type) -> None:
        # Under DDP, Lightning makes a process group for each prepare_data that differs from the base class's.
        idle = ["prepare_data", "setup", "teardown"]
        kind = type(data)
        if not isinstance(data, base):
            kind = type(kind.__name__, (kind, base), {"__qualname__": kind.__qualname__})
            hooks = (name for name in dir(base) if isinstance(getattr(base, name), FunctionType))
            idle += [name for name in hooks if name[0] != "_" and not defines(data, name)]
        own = {name: MethodType(getattr(base, name), self) for name in idle}
        vars(self).update(own | loaders, _data=data, _kind=kind)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For ``isinstance``, and for the key under which Lightning saves the state."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_data"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._data, name, value)


def _unsharded(make_loader: Callable[[], Any]) -> Any:
    """Rebuild a plain loader so that every rank gets every sample. Lightning would pad its shards.

    Lightning's ``predict`` also fails on a loader whose batch size was not given by keyword.
    """
    loader = make_loader()
    in_full = SequentialSampler | RandomSampler | EvaluationSampler
    if type(loader) is not DataLoader or loader.batch_size is None or not isinstance(loader.sampler, in_full):
        return loader
    kept = ("batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "worker_init_fn")
    sampler = EvaluationSampler(len(loader.dataset))  # type: ignore[arg-type]
    return DataLoader(loader.dataset, sampler=sampler, **{name: getattr(loader, name) for name in kept})
