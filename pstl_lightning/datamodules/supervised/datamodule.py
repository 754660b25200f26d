"""What every DataModule of labelled samples shares: the split, its state and the loaders."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Self

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch.utils.data import DataLoader

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.datamodules.samplers import EvaluationSampler, TrainingSampler
from pstl_lightning.datamodules.splits.by_class import split_by_class
from pstl_lightning.datamodules.splits.samples import ClassifiedSamples, Indices, Mask, Split
from pstl_lightning.datamodules.splits.sizes import SplitSizes
from pstl_lightning.datamodules.splits.strata import strata_of
from pstl_lightning.datamodules.supervised.conflicts import conflicting
from pstl_lightning.datamodules.supervised.dataset import Runs, Sample, SplitDataset
from pstl_lightning.datamodules.supervised.sets import AnyInputs, SampleSet, share_classes
from pstl_lightning.errors import InputError, require_at_least
from pstl_lightning.linking import link
from pstl_lightning.loop import coming_epoch
from pstl_lightning.seeding import run_seed
from pstl_lightning.tasks.task import Kind

log = logging.getLogger(__name__)

LABELLED = ("train", "val")
_NONE: Indices = np.empty(0, np.int64)


class _Groups(NamedTuple):
    """A number for each sample, which those that must share a role share."""

    pool: Indices
    tested: Indices


class SupervisedDataModule(TransferDataModule, Generic[AnyInputs], ABC):
    """Serve ``(inputs, targets)`` from a seeded, stratified split. A subclass reads and batches the inputs.

    Repeats count once, duplicates and groups stay on one side of the split, and no module is tested on what
    it has learnt from. ``ImageDataModule`` describes the options.
    """

    batch_kind: str
    """Messages call the samples by it."""
    may_hold_duplicates = True
    """False if each sample is known to have been drawn, scanned or written by itself."""
    trains_on_lone_sample = True
    """False if an epoch's last batch is dropped when it has one sample, as BatchNorm needs."""

    def __init__(
        self,
        split: str,
        train_size: int | None,
        test_size: int | None,
        val_split: int | float,
        batch_size: int | None,
        num_workers: int,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        self.sizes = SplitSizes(split, train_size, test_size, val_split)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.seed = run_seed()
        self.wants_numbers = False
        """Whether the labels are read as numbers, which the model decides."""
        self._served: LightningModule | None = None
        self._target: Self | None = None
        self._saved: dict[str, Any] = {}
        self._seen = _NONE

    # What a kind of input supplies

    @abstractmethod
    def read(self) -> tuple[SampleSet[AnyInputs], SampleSet[AnyInputs] | None]:
        """Return the training samples, and the test samples if they are a set of their own."""

    def read_unlabelled(self) -> SampleSet[AnyInputs] | None:
        """Return the samples for ``predict``, or None for the held-out ones."""
        return None

    @abstractmethod
    def _dataset(
        self, samples: SampleSet[AnyInputs], indices: Indices, training: bool
    ) -> SplitDataset[AnyInputs]:
        """Return these samples as the served module reads them."""

    def _duplicates(self, sets: Sequence[SampleSet[AnyInputs]]) -> Indices:
        """Return the (pairs, 2) indices, over the sets end to end, of samples that are nearly repeats."""
        return _NONE

    def _training_batch_size(self, dataset: SplitDataset[AnyInputs]) -> int:
        return self.batch_size or (32 if len(dataset) <= 5000 else 128)

    def _evaluation_batch_size(self, dataset: SplitDataset[AnyInputs]) -> int:
        return self.batch_size or 32

    # The module and the source

    def read_for(self, model: type[LightningModule]) -> None:
        """Read the labels as numbers if the model is a regressor."""
        wanted = bool(getattr(model, "wants_numbers", self.wants_numbers))
        if wanted != self.wants_numbers:
            self.wants_numbers = wanted
            for name in list(vars(self)):
                if isinstance(getattr(type(self), name, None), cached_property):
                    delattr(self, name)
        if self._target is not None:
            self._target.read_for(model)

    def serve(self, module: LightningModule) -> None:
        """Make the loaders for this module, until a Trainer runs another."""
        self.read_for(type(module))
        self._served = module

    def pair_with(self, source: LightningDataModule) -> None:
        """Keep every sample that this target validates or tests on out of the source's training."""
        if source is self or not isinstance(source, SupervisedDataModule):
            return
        if source.batch_kind == self.batch_kind:
            source._target = self
            vars(source).pop("indices", None)

    def prepare_data(self) -> None:
        if self._target is not None:
            self._target.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        if (module := self._running_module) is not None:
            self.read_for(type(module))
        if stage != "predict" or self._unlabelled is None:
            _ = self.indices

    @property
    def _module(self) -> Any:
        """The running Trainer's module, else the one that is served, else the last Trainer's, else None."""
        last = None if self.trainer is None else self.trainer.lightning_module
        return next((it for it in (self._running_module, self._served, last) if it is not None), None)

    # The split

    @property
    def classes(self) -> list[str]:
        """The names of the classes, labels or numbers, in the order of the targets."""
        return list(self._pool.classes)

    @property
    def kind(self) -> Kind:
        """The task that the labels set."""
        return self._pool.kind

    @cached_property
    def indices(self) -> Split:
        """The split: a loaded checkpoint's if it was made on the same samples, else drawn from the seed."""
        if self._saved.get("fingerprint") == self._fingerprint:
            split = Split(*(self._saved[part].long().numpy() for part in Split._fields))
        else:
            usable = self._usable()
            split = self._with_saved_roles(self._draw(usable), usable)
        return self._unseen(split, self._seen)

    def _usable(self) -> Indices:
        """Return each sample of the pool once, unless it is held out elsewhere or has two classes."""
        held_out = [self._tested.inputs.digests if self._has_test_set else np.empty(0, np.int64)]
        if self._target is not None:
            held_out.append(self._target.digests("val", "full_test"))
        conflicts = conflicting(self._sets, self.batch_kind)
        return _without_repeats(self._pool.inputs.digests, np.concatenate([*held_out, conflicts]))

    def _draw(self, usable: Indices) -> Split:
        room = self.sizes.train_count(len(usable)) // 2
        pool = self._stratified(self._pool, self._groups.pool, room)
        test = self._stratified(self._tested, self._groups.tested, room) if self._has_test_set else None
        split = split_by_class(self.sizes, pool, test, usable, self._barred(), self.seed)
        if len(usable) < len(pool):
            log.warning(
                f"{pool.origin}: left out {len(pool) - len(usable)} repeated or held-out {pool.noun}."
            )
        return split

    def _stratified(self, samples: SampleSet[AnyInputs], groups: Indices, room: int) -> ClassifiedSamples:
        return ClassifiedSamples(samples.origin, self.batch_kind, groups, strata_of(samples.labels, room))

    def _with_saved_roles(self, split: Split, usable: Indices) -> Split:
        """If the samples have changed since a checkpoint, let those that remain keep their roles."""
        if not self._saved:
            return split
        roles = [self._saved[f"{part}_digests"].numpy() for part in LABELLED]
        train, val = (np.flatnonzero(np.isin(self._pool.inputs.digests, role)) for role in roles)
        if not (len(train) and len(val)):
            return split
        return Split(train, val, split.test, split.full_test if self._has_test_set else usable)

    def _barred(self) -> Mask:
        """Mark the pool's samples in the group of a test sample, or of one that the target holds out."""
        barred = np.zeros(len(self._pool), bool)
        if self._has_test_set:
            barred |= np.isin(self._groups.pool, self._groups.tested)
        if (target := self._target) is not None:
            numbers = self._number_groups([self, target])
            theirs = _Groups(numbers[len(self._sets)], numbers[-1])
            held_out = [theirs.pool[target.indices.val], theirs.tested[target.indices.full_test]]
            barred |= np.isin(numbers[0], np.concatenate(held_out))
        return barred

    def digests(self, *parts: str) -> Indices:
        """Return the hashes of the samples in these parts of the split."""
        sets = {"train": self._pool, "val": self._pool, "full_test": self._tested}
        return np.concatenate([sets[part].inputs.digests[getattr(self.indices, part)] for part in parts])

    def never_test_on(self, digests: Indices) -> None:
        """Drop from the test sets the samples that a network has learnt from, and their groups."""
        self._seen = np.union1d(self._seen, digests)
        if "indices" in vars(self):
            self.indices = self._unseen(self.indices, self._seen)

    def _unseen(self, split: Split, seen: Indices) -> Split:
        digests = np.concatenate([self._pool.inputs.digests, self._tested.inputs.digests])
        seen_groups = np.concatenate(self._groups)[np.isin(digests, seen)]
        fresh = ~np.isin(self._groups.tested, seen_groups)
        origin = self._tested.origin
        test, full_test = (part[fresh[part]] for part in (split.test, split.full_test))
        if (len(test), len(full_test)) == (len(split.test), len(split.full_test)):
            return split
        noun = self.batch_kind
        if not len(full_test):
            raise InputError(f"{origin}: the weights were trained on all test {noun}. Give other {noun}.")
        log.warning(f"{origin}: testing on the {len(full_test)} {noun} that the weights were not trained on.")
        return split._replace(test=test if len(test) else full_test, full_test=full_test)

    def fingerprint(self) -> str:
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        parts = {part: torch.from_numpy(indices).int() for part, indices in self.indices._asdict().items()}
        seen = {f"{part}_digests": torch.from_numpy(self.digests(part)) for part in LABELLED}
        return {"seed": self.seed, "fingerprint": self._fingerprint, **parts, **seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = {key: it.cpu() if torch.is_tensor(it) else it for key, it in state_dict.items()}
        self.seed = state_dict["seed"]
        vars(self).pop("indices", None)
        self.never_test_on(np.concatenate([self._saved[f"{part}_digests"].numpy() for part in LABELLED]))

    # The loaders

    def train_dataloader(self) -> DataLoader[Sample]:
        dataset = self._dataset(self._pool, self.indices.train, training=True)
        dataset.seed = self.seed
        dataset.sample_groups = self._groups.pool[self.indices.train].tolist()
        sampler = TrainingSampler(dataset)
        if self.trainer is not None:
            # After a resume, Lightning starts the workers before it tells the sampler the epoch.
            sampler.set_epoch(coming_epoch(self.trainer))
        batch_size = self._training_batch_size(dataset)
        ends_alone = len(sampler) > batch_size and len(sampler) % batch_size == 1
        return DataLoader(
            dataset,
            batch_size=batch_size,
            sampler=sampler,
            num_workers=self.num_workers,
            collate_fn=dataset.collate_fn,
            drop_last=ends_alone and not self.trains_on_lone_sample,
        )

    def val_dataloader(self) -> DataLoader[Sample]:
        return self._scoring_loader(self._pool, self.indices.val)

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._scoring_loader(self._tested, self._held_out.test)

    def full_test_dataloader(self) -> DataLoader[Sample]:
        """Return all held-out samples: forty cannot separate two methods."""
        return self._scoring_loader(self._tested, self._held_out.full_test)

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return ``(inputs, names)`` of the unlabelled samples, or else of all held-out ones, in order."""
        if self._unlabelled is None:
            dataset = self._dataset(self._tested, self._held_out.full_test, training=False)
        else:
            dataset = self._dataset(self._unlabelled, np.arange(len(self._unlabelled)), training=False)
        dataset.named = True
        if (lengths := dataset.lengths()) is None:
            return self._in_order(dataset)
        runs = Runs(dataset, lengths)
        return DataLoader(
            runs,
            batch_size=1,
            sampler=EvaluationSampler(len(runs)),
            num_workers=self.num_workers,
            collate_fn=itemgetter(0),
        )

    def _scoring_loader(self, samples: SampleSet[AnyInputs], indices: Indices) -> DataLoader[Sample]:
        """A score does not depend on the order, so samples of like length come together."""
        dataset = self._dataset(samples, indices, training=False)
        if (lengths := dataset.lengths()) is not None:
            dataset = self._dataset(samples, indices[lengths.argsort(kind="stable")], training=False)
        return self._in_order(dataset)

    def _in_order(self, dataset: SplitDataset[AnyInputs]) -> DataLoader[Sample]:
        return DataLoader(
            dataset,
            batch_size=self._evaluation_batch_size(dataset),
            sampler=EvaluationSampler(len(dataset)),
            num_workers=self.num_workers,
            collate_fn=dataset.collate_fn,
        )

    @property
    def _held_out(self) -> Split:
        return self._unseen(self.indices, getattr(self._module, "trained_on", _NONE))

    # What was read

    @cached_property
    def _sets(self) -> tuple[SampleSet[AnyInputs], ...]:
        """The pool, and then the test set if that is one of its own."""
        train, *others = (self._for_model(samples) for samples in self.read() if samples is not None)
        tested = "".join(f", and {len(test):,} to test on" for test in others)
        log.info(f"{train.origin}: {len(train):,} {self.batch_kind}{tested}. {train.describe_labels()}")
        return share_classes(train, *others) if others else (train,)

    def _for_model(self, samples: SampleSet[AnyInputs]) -> SampleSet[AnyInputs]:
        return samples.as_numbers() if self.wants_numbers else samples

    @property
    def _pool(self) -> SampleSet[AnyInputs]:
        """The samples that training and validation are drawn from."""
        return self._sets[0]

    @property
    def _tested(self) -> SampleSet[AnyInputs]:
        """The samples that the test is drawn from."""
        return self._sets[-1]

    @property
    def _has_test_set(self) -> bool:
        return len(self._sets) > 1

    @cached_property
    def _groups(self) -> _Groups:
        numbers = self._number_groups([self])
        return _Groups(pool=numbers[0], tested=numbers[-1])

    def _number_groups(self, modules: Sequence[Self]) -> list[Indices]:
        """Number the samples of each of their sets. Repeats, duplicates and a group's samples share one."""
        sets = [samples for module in modules for samples in module._sets]
        digests = np.concatenate([samples.inputs.digests for samples in sets])
        names = [name for samples in sets for name in samples.groups or [None] * len(samples)]
        duplicates = self._duplicates(sets) if any(it.may_hold_duplicates for it in modules) else _NONE
        numbers = link(len(digests), [digests.tolist(), names], duplicates)
        return np.split(numbers, np.cumsum([len(samples) for samples in sets[:-1]]))

    @cached_property
    def _unlabelled(self) -> SampleSet[AnyInputs] | None:
        return self.read_unlabelled()

    @cached_property
    def _fingerprint(self) -> str:
        found = hashlib.sha256()
        for samples in self._sets:
            labels = samples.labels.astype(np.int64) if samples.kind == "multiclass" else samples.labels
            found.update(samples.inputs.digests.tobytes() + labels.tobytes())
        return found.hexdigest()


def _without_repeats(digests: Indices, barred: Indices) -> Indices:
    """Return the index of each sample's first occurrence, leaving out those whose digest is ``barred``."""
    first = np.sort(np.unique(digests, return_index=True)[1])
    return first[~np.isin(digests[first], barred)]
