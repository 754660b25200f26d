"""The DataModule of the health domain."""

import copy
import logging
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.datamodules.health.cohort import Cohort, Reading, read_cohort, read_new_subjects
from pstl_lightning.datamodules.health.dataset import SubjectDataset
from pstl_lightning.datamodules.health.encoders import Singles
from pstl_lightning.datamodules.health.listing import write_lists
from pstl_lightning.datamodules.health.matching import (
    check_answers,
    check_features,
    judge_subjects,
    may_have_trained,
    outcomes_of,
)
from pstl_lightning.datamodules.health.preparation import Doubles, Origin, Preparation, State
from pstl_lightning.datamodules.health.public import find_table
from pstl_lightning.datamodules.health.splits import SubjectSplit, split_cohort, split_source
from pstl_lightning.datamodules.health.subject_ids import FileRole, IdRules
from pstl_lightning.datamodules.samplers import EvaluationSampler, TrainingSampler
from pstl_lightning.datamodules.splits.by_group import FEWEST_TRAINING
from pstl_lightning.datamodules.splits.sizes import SplitSizes
from pstl_lightning.errors import InputError, require_at_least, require_between
from pstl_lightning.files import file_digest
from pstl_lightning.seeding import run_seed

log = logging.getLogger(__name__)

Part = Literal["fit", "val", "training", "test", "held_out"]
Mark = Literal[".", ","]


@runtime_checkable
class OutcomeNetwork(Protocol):
    """A module with the preparation that it was built for, if any, and its subjects' pseudonyms."""

    built_for: Preparation | None
    trained_on: list[str]


class HealthDataModule(TransferDataModule):
    """A survey table or a methylation matrix, joined by subject id to a table of outcomes.

    Args:
        features: The survey or the matrix (betas or M-values): CSV, TSV, gzip, .xlsx, Parquet or a GEO series
            matrix. An accession such as ``GSE41169`` downloads one. For ``predict``, the new subjects.
        outcomes: A table with a number per subject and outcome, or a GEO accession for its sample
            characteristics. ``predict`` does not read it.
        split: ``limited`` trains on 400 subjects and tests on 40, or on fewer if the cohort is smaller.
            ``enough`` trains on four fifths.
        train_size: The number of training subjects, those for validation included.
        test_size: The number of test subjects.
        val_split: The share of the training subjects that validates.
        split_seed: The seed of the split. Default: the run's.
        components: The most principal components that stand for a methylation matrix.
        input_noise: Noise on the training inputs, in multiples of what equals the best ridge penalty.
        batch_size: Subjects per training step.
        outcome_columns: The outcomes to predict. Default: every column of numbers.
        kind: What ``features`` is. Default: methylation if it names CpGs or holds only betas.
        subjects_in: Where ``features`` has its subjects. Default: wherever the outcomes' ids are found.
        id_column: The column of subject ids. Default: the one that the two files share. This, ``sep``,
            ``decimal``, ``header`` and ``sheet`` also take a value per file: ``{features: a, outcomes: b}``.
        id_pattern: A regular expression whose first group is the part of an id that names the subject. Ids
            that do not start with it are left out.
        missing_values: Further spellings of a missing value, such as ``[-9, refused]``, or by column:
            ``{drinks: [99], '*': [refused]}``. A column's empty list says that its odd values are real.
        max_absent: The largest share of a checkpoint's CpGs or questions that other subjects' data may lack.
        feature_columns: The questions to read. Default: all but ids, dates, free text and copies of outcomes.
        sep: The character between a text file's cells. Default: the one that splits its lines alike.
        decimal: The decimal mark of columns that could be read with either.
        header: The row that names the columns, counted from 1. Default: the first below any titles.
        sheet: The name of a workbook's sheet. Default: its only table.
        group: What keeps families or one patient's samples on one side of the split: a column, or a regular
            expression whose first group is cut from the ids.
        new_cohort: Whether exported weights, which list no subjects, were trained on none of these.

    Example::

        data = HealthDataModule("betas.csv.gz", "lab.xlsx", sheet="visit 1", group="household")
    """

    batch_kind = "subjects"

    def __init__(
        self,
        features: str,
        outcomes: str | None = None,
        split: Literal["limited", "enough"] = "limited",
        train_size: int | None = None,
        test_size: int | None = None,
        val_split: float = 0.1,
        split_seed: int | None = None,
        components: int = 500,
        input_noise: float = 0.8,
        batch_size: int = 64,
        outcome_columns: list[str] | None = None,
        kind: Literal["survey", "methylation"] | None = None,
        subjects_in: Literal["rows", "columns"] | None = None,
        id_column: dict[FileRole, str] | str | None = None,
        id_pattern: str | None = None,
        missing_values: dict[str, list[str | float]] | list[str | float] | None = None,
        max_absent: float = 0.2,
        feature_columns: list[str] | None = None,
        sep: dict[FileRole, str] | str | None = None,
        decimal: dict[FileRole, Mark] | Mark | None = None,
        header: dict[FileRole, int] | int | None = None,
        sheet: dict[FileRole, str | int] | str | int | None = None,
        group: str | None = None,
        new_cohort: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(0, split_seed=split_seed)
        require_at_least(1, components=components, batch_size=batch_size)
        require_at_least(FEWEST_TRAINING, train_size=train_size)
        require_between(0, 0.5, val_split=val_split)
        require_between(0, 1, max_absent=max_absent)
        require_between(0, 100, input_noise=input_noise)
        self.features = features
        self.outcomes = outcomes
        self.components = components
        self.input_noise = input_noise
        self.batch_size = batch_size
        self.max_absent = max_absent
        self.new_cohort = new_cohort
        self.sizes = SplitSizes(split, train_size, test_size, val_split)
        codes = missing_values if isinstance(missing_values, dict) else {"*": missing_values or []}
        self.reading = Reading(
            kind,
            outcome_columns or (),
            feature_columns or (),
            {column: list(map(str, words)) for column, words in codes.items()},
            IdRules(id_column, id_pattern, subjects_in),
            sep,
            decimal,
            header,
            sheet,
            group,
        )
        self.seed = run_seed()
        self.split_seed = self.seed if split_seed is None else split_seed
        self.source: HealthDataModule | None = None
        self._target: HealthDataModule | None = None
        self._preparation: Preparation | None = None
        self._inputs: Singles | None = None
        self._trained_on: list[str] = []

    def pair_with(self, source: LightningDataModule) -> None:
        """Make ``source`` hold out the subjects that this holds out, since they share their outcomes."""
        if not isinstance(source, HealthDataModule) or source is self:
            return
        if "split" in vars(source):
            raise InputError("The source is already split. Call pair_with before using either one.")
        self.source = source
        source._target = self
        group = self.reading.group or source.reading.group
        for data in (self, source):
            if group is not None and data.reading.group is None:
                data.reading = replace(data.reading, group=group, group_optional=data is source)
                vars(data).pop("cohort", None)

    def setup(self, stage: str) -> None:
        """Read and check the files. Nothing is fitted yet, since Lightning loads a checkpoint after this."""
        self._file("features")
        if stage != "predict":
            _ = self.cohort
            try:
                _ = self.source and self.source.cohort
            except InputError as error:
                # Whoever has trained weights need not have the source's files. Its group still binds.
                log.info("The source's data cannot be read, so only its options are used: %s", error)
                self.source = None
        if stage == "fit":
            _ = self.split

    @cached_property
    def cohort(self) -> Cohort:
        if self.outcomes is None:
            raise InputError("outcomes: give the table of outcomes. Only predict does without it.")
        return read_cohort(self._file("features"), self._file("outcomes"), self.reading)

    def _file(self, option: FileRole) -> Path:
        return find_table(getattr(self, option), option)

    @cached_property
    def split(self) -> SubjectSplit:
        """The subjects of each role: a checkpoint's if one was loaded, else drawn at first use."""
        if self._preparation is not None:
            return self.split_of(self._preparation)
        if self._target is None:
            return split_cohort(self.sizes, self.cohort, self.split_seed)
        return split_source(self.sizes, self.cohort, self.split_seed, self._target.cohort, self._target.split)

    def split_of(self, preparation: Preparation) -> SubjectSplit:
        """Return the roles that this cohort's subjects had when ``preparation`` was fitted."""
        cohort = self.cohort
        origin = preparation.origin
        if preparation.split is not None:
            return preparation.split.renamed(
                lambda role: dict.fromkeys(cohort.subjects[at] for at in cohort.find(role) if at is not None)
            )
        # An export lists nobody, but its seed draws the same split from the same cohort.
        with suppress(InputError):
            split = split_cohort(self.sizes, cohort, origin.seed)
            if origin.agrees(Origin.of(cohort, split, origin.seed)):
                return split
        if may_have_trained(preparation, cohort) and not self.new_cohort:
            raise InputError(
                f"These weights may have been trained on the subjects of {cohort.features.file}, and an "
                "export does not say on which. Give the checkpoint, or the files and sizes that trained "
                "them. If these subjects are all new, set new_cohort: true."
            )
        return SubjectSplit([], [], [], [])

    @property
    def preparation(self) -> Preparation:
        """The split, encoder and scales: a checkpoint's if one was loaded, else fitted at first use."""
        if self._preparation is None:
            self._preparation, self._inputs = self._fit(with_val=False)
        return self._preparation

    @cached_property
    def without_validation(self) -> "HealthDataModule":
        """A view that is prepared on the validation subjects too, for methods that validate on nobody."""
        view = copy.copy(self)
        view._preparation, view._inputs = self._fit(with_val=True)
        return view

    def _fit(self, with_val: bool) -> tuple[Preparation, Singles]:
        target = self._target or self
        origin = Origin.of(target.cohort, target.split, target.split_seed, self.cohort.features.id_column)
        return Preparation.fit(self.cohort, self.split, self.components, origin, with_val)

    def seen_by(self, module: object) -> "HealthDataModule":
        """Return a view with the inputs that a trained network knows, which never tests on its subjects."""
        if not isinstance(module, OutcomeNetwork) or module.built_for is None:
            return self
        view = copy.copy(self)
        view._trained_on = module.trained_on
        view._use(module.built_for)
        return view

    def _use(self, preparation: Preparation) -> None:
        if self._preparation is None or self._preparation.identity != preparation.identity:
            self._inputs = None
        if self._preparation is not preparation:
            for name in ("split", "without_validation"):
                vars(self).pop(name, None)
        self._preparation = preparation

    def fingerprint(self) -> str:
        return " ".join(file_digest(self._file(role)) for role in get_args(FileRole) if getattr(self, role))

    def state_dict(self) -> State:
        return self.preparation.state

    def load_state_dict(self, state_dict: State) -> None:
        self._use(Preparation.from_state(state_dict))

    def places(self, part: Part) -> list[int]:
        """Return where in the cohort the subjects of ``part`` are. In another cohort, all are held out."""
        cohort = self.cohort
        places = cohort.places(getattr(self.split, part))
        if part == "held_out" or (part == "test" and not places):
            barred = self.groups_of(self.split, self._trained_on)
            listed = set(places)
            places += [
                at for at, group in enumerate(cohort.groups) if group not in barred and at not in listed
            ]
        if not places:
            raise InputError(
                f"{self.cohort.features.file} has none of the checkpoint's {part} subjects. "
                "Give the files that it was trained on; other subjects can be tested or predicted."
            )
        return places

    def groups_of(self, split: SubjectSplit, trained_on: list[str]) -> set[int]:
        """Return the groups with a training subject of ``split``, or one of the pseudonyms ``trained_on``."""
        places = [*self.cohort.places(split.training), *self.cohort.find(trained_on)]
        return {self.cohort.groups[place] for place in places if place is not None}

    def write_lists(self, folder: Path) -> None:
        """Write which subjects and columns were used, and why the others were not."""
        used = {"data": self, "source": self.source}
        write_lists(
            folder,
            {
                name: (it.cohort, it.split, it._preparation)
                for name, it in used.items()
                if it and it._preparation
            },
        )

    def arrays(self, part: Part) -> tuple[Singles, Doubles]:
        """Return the inputs of ``part``, and its outcomes in their own units with NaN where missing."""
        preparation = self.preparation
        cohort = self.cohort
        if self._inputs is None:
            check_features(preparation, cohort.features, self.max_absent)
            check_answers(preparation, cohort.features)
            self._inputs = preparation.inputs(cohort.features, cohort.rows)
        places = self.places(part)
        return self._inputs[places], outcomes_of(preparation, cohort)[places]

    def train_dataloader(self) -> DataLoader[Any]:
        subjects = self._dataset("fit", self.input_noise * self.preparation.scales.noise)
        return DataLoader(subjects, batch_size=self.batch_size, sampler=TrainingSampler(subjects))

    def val_dataloader(self) -> DataLoader[Any]:
        return _in_order(self.seen_by(self._running_module)._dataset("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return _in_order(self.seen_by(self._running_module)._dataset("test"))

    def full_test_dataloader(self) -> DataLoader[Any]:
        return _in_order(self.seen_by(self._running_module)._dataset("held_out"))

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return every subject of ``features``, in the file's order."""
        preparation = self.seen_by(self._running_module).preparation
        names = preparation.encoder.names
        records = read_new_subjects(self._file("features"), self.reading, names, preparation.origin.id_column)
        check_features(preparation, records, self.max_absent)
        empty, warnings = judge_subjects(preparation, records, self.max_absent)
        inputs = preparation.inputs(records, np.arange(len(records.ids)))
        inputs[empty] = np.nan
        return _in_order(SubjectDataset(torch.from_numpy(inputs), records.ids, warnings=warnings))

    def _dataset(self, part: Part, noise: float = 0.0) -> SubjectDataset:
        inputs, outcomes = self.arrays(part)
        places = self.places(part)
        return SubjectDataset(
            torch.from_numpy(inputs),
            sample_ids=[self.cohort.subjects[place] for place in places],
            outcomes=torch.from_numpy(outcomes).float(),
            sample_groups=[self.cohort.groups[place] for place in places],
            noise=noise,
            seed=self.seed,
        )


def _in_order(subjects: SubjectDataset) -> DataLoader[Any]:
    return DataLoader(subjects, batch_size=512, sampler=EvaluationSampler(len(subjects)))
