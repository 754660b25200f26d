"""Everything that is learned from the training subjects before a network is, and its saved form."""

import hashlib
import logging
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.encoders import Components, Places, Singles, SurveyCode
from pstl_lightning.datamodules.health.splits import SubjectSplit
from pstl_lightning.datamodules.health.subject_ids import match
from pstl_lightning.datamodules.health.tables.cells import examples
from pstl_lightning.datamodules.health.tables.table import Records
from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Doubles = NDArray[np.float64]
State = dict[str, Any]
"""Tensors and primitives, under keys such as ``encoder.loadings``."""

INPUT_LENGTH = 4.0
"""The inputs' root-mean-square length. One factor for all keeps the small components small."""
_Part = TypeVar("_Part")


@dataclass(frozen=True, eq=False)
class Scales:
    """Per outcome and in its own units, where the training subjects lie; and how inputs are centred."""

    names: list[str]
    low: Doubles
    span: Doubles
    median: Doubles
    spread: Doubles
    """The mean distance from the median."""
    observed: float
    """The mean number of outcomes that a subject has."""
    input_mean: Singles
    input_gain: float
    noise: float
    """The deviation of input noise that regularises as much as the best ridge penalty does."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """A split, and the encoder and scales fitted on its training subjects."""

    split: SubjectSplit
    encoder: Components | SurveyCode
    scales: Scales
    seed: int

    @classmethod
    def fit(
        cls, cohort: Cohort, split: SubjectSplit, components: int, seed: int
    ) -> tuple["Preparation", Singles]:
        """Return the preparation, and the inputs of all the cohort's subjects."""
        training, records = cohort.places(split.training), cohort.features
        rows = cohort.rows[training]
        encoder = (
            Components.fit(records, rows, components)
            if records.methylation
            else SurveyCode.fit(records, rows)
        )
        inputs = encoder.encode(records, cohort.rows, _columns(encoder.names, records))
        mean = inputs[training].mean(0)
        gain = INPUT_LENGTH / float(np.sqrt(np.square(inputs[training] - mean).sum(1).mean()))
        inputs = (inputs - mean) * np.float32(gain)

        outcomes = cohort.outcomes[training]
        varies = np.fmax.reduce(outcomes) > np.fmin.reduce(outcomes)
        names = [name for name, kept in zip(cohort.outcome_names, varies, strict=True) if kept]
        if not names:
            raise InputError("outcomes: none varies between the training subjects. Check the file.")
        if flat := [name for name in cohort.outcome_names if name not in names]:
            log.warning(
                "outcomes: leaving out %s, which the training subjects do not vary in.", examples(flat)
            )
        outcomes = outcomes[:, varies]
        low, span = np.nanmin(outcomes, 0), np.nanmax(outcomes, 0) - np.nanmin(outcomes, 0)
        median = np.nanmedian(outcomes, 0)
        spread = np.nanmean(np.abs(outcomes - median), 0)
        observed = float(np.isfinite(outcomes).sum(1).mean())
        fit = len(split.fit)
        penalty = fit_ridge(inputs[training[:fit]], np.nan_to_num((outcomes[:fit] - median) / span))[2]
        scales = Scales(names, low, span, median, spread, observed, mean, gain, float(np.sqrt(penalty / fit)))
        return cls(split, encoder, scales, seed), inputs

    @property
    def kind(self) -> str:
        return "methylation" if isinstance(self.encoder, Components) else "survey"

    @cached_property
    def identity(self) -> str:
        """Equal for two preparations that give a network the same inputs and outcomes."""
        centre = self.encoder.mean if isinstance(self.encoder, Components) else self.encoder.median
        described = repr(
            (self.split.training, self.scales.names, self.encoder.names, len(self.scales.input_mean))
        )
        return hashlib.sha256(
            described.encode() + centre.tobytes() + self.scales.median.tobytes()
        ).hexdigest()

    def absent(self, records: Records) -> list[str]:
        """Return the CpGs or questions that ``records`` lacks."""
        columns = _columns(self.encoder.names, records)
        return [self.encoder.names[at] for at in np.flatnonzero(columns < 0)]

    def inputs(self, records: Records, rows: Places) -> Singles:
        """Return the network's inputs for these rows, finding each CpG or question by name."""
        encoded = self.encoder.encode(records, rows, _columns(self.encoder.names, records))
        return (encoded - self.scales.input_mean) * np.float32(self.scales.input_gain)

    @cached_property
    def state(self) -> State:
        """Built once, so that a checkpoint holds the tensors once however often it refers to them."""
        state: State = {"kind": self.kind, "seed": self.seed}
        for name in ("split", "encoder", "scales"):
            for key, value in vars(getattr(self, name)).items():
                state[f"{name}.{key}"] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        # One text unpickles far faster than 187,000, and the readers leave no NUL in a name.
        return state | {"encoder.names": "\0".join(self.encoder.names)}

    @classmethod
    def from_state(cls, state: State) -> "Preparation":
        plain = {
            key: value.cpu().numpy() if torch.is_tensor(value) else value for key, value in state.items()
        }
        plain["encoder.names"] = state["encoder.names"].split("\0")

        def part(kind: type[_Part], name: str) -> _Part:
            return kind(**{field.name: plain[f"{name}.{field.name}"] for field in fields(kind)})  # type: ignore[arg-type]

        encoder = (
            part(Components, "encoder") if state["kind"] == "methylation" else part(SurveyCode, "encoder")
        )
        return cls(part(SubjectSplit, "split"), encoder, part(Scales, "scales"), state["seed"])


def _columns(names: list[str], records: Records) -> Places:
    if names == records.names:
        return np.arange(len(names))
    return np.array([-1 if at is None else at for at in match(names, records.names)], dtype=np.intp)


def fit_ridge(inputs: Singles, targets: NDArray[Any]) -> tuple[Doubles, Doubles, float]:
    """Return the weights, offset and penalty of the ridge regression with the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    ridge = RidgeCV(INPUT_LENGTH**2 * np.logspace(-4, 2, 25), scoring="neg_mean_absolute_error")
    ridge.fit(inputs.astype(np.float64), targets.astype(np.float64))
    return np.atleast_2d(ridge.coef_).T, np.atleast_1d(ridge.intercept_), float(ridge.alpha_)
