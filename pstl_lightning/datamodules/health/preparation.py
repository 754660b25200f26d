"""Everything that is learned from the training subjects before a network is, and its saved form."""

import hashlib
import logging
import math
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.encoders import Components, Places, Singles, SurveyCode
from pstl_lightning.datamodules.health.splits import SubjectSplit
from pstl_lightning.datamodules.health.subject_ids import digest, pseudonym
from pstl_lightning.datamodules.health.table import Records, probe
from pstl_lightning.datamodules.tables.names import match
from pstl_lightning.errors import InputError, listed

log = logging.getLogger(__name__)

Doubles = NDArray[np.float64]
State = dict[str, Any]
"""Tensors and primitives, under keys such as ``encoder.loadings``."""

PRIVATE = "private"
"""The key of all that could identify a subject. Only checkpoints have it, and only as pseudonyms."""
INPUT_LENGTH = 4.0
"""The inputs' root-mean-square length. One factor for all keeps the small components small."""
_ROLES = ("fit", "val", "test", "held_out")
_EVEN_SHRINKAGE = 0.2
_Part = TypeVar("_Part")


@dataclass(frozen=True, eq=False)
class Scales:
    """Per outcome and in its own units, where the fitted subjects lie; and how inputs are centred."""

    names: list[str]
    low: Doubles
    span: Doubles
    score_span: list[float]
    """The range over all training subjects, which is the unit of every method's test score."""
    median: Doubles
    spread: Doubles
    """The mean distance from the median."""
    observed: float
    """The mean number of outcomes that a subject has."""
    input_mean: Singles
    input_gain: float
    noise: float
    """The deviation of input noise that regularises as much as the best ridge penalty does."""


@dataclass(frozen=True)
class Origin:
    """What lets a model without ids recognise the split that it came from."""

    seed: int
    spreads: dict[str, float]
    """Per outcome, the training subjects' mean distance from their median. A source has its target's."""
    id_column: str = ""

    @classmethod
    def of(cls, cohort: Cohort, split: SubjectSplit, seed: int, id_column: str = "") -> "Origin":
        outcomes = cohort.outcomes[cohort.places(split.training)].T
        given = {name: row[~np.isnan(row)] for name, row in zip(cohort.outcome_names, outcomes, strict=True)}
        spreads = {
            name: float(np.abs(row - np.median(row)).mean()) for name, row in given.items() if row.size
        }
        return cls(seed, spreads, id_column)

    def agrees(self, other: "Origin") -> bool:
        shared = self.spreads.keys() & other.spreads.keys()
        return bool(shared) and all(math.isclose(self.spreads[name], other.spreads[name]) for name in shared)


@dataclass(frozen=True, eq=False)
class Preparation:
    """A split, and the encoder and scales fitted on the subjects that the weights are fitted on."""

    split: SubjectSplit | None
    """In pseudonyms. An export has none."""
    encoder: Components | SurveyCode
    scales: Scales
    origin: Origin

    @classmethod
    def fit(
        cls, cohort: Cohort, split: SubjectSplit, components: int, origin: Origin, with_val: bool = False
    ) -> tuple["Preparation", Singles]:
        """Return the preparation, and all subjects' inputs. ``with_val`` is for what validates on nobody."""
        training, records = cohort.places(split.training if with_val else split.fit), cohort.features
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

        outcomes = cohort.outcomes[training[: len(split.fit)]]
        varies = np.fmax.reduce(outcomes) > np.fmin.reduce(outcomes)
        names = [name for name, kept in zip(cohort.outcome_names, varies, strict=True) if kept]
        if not names:
            raise InputError("outcomes: none varies between the training subjects. Check the file.")
        if flat := [name for name in cohort.outcome_names if name not in names]:
            log.warning(
                "outcomes: leaving out %s, which the training subjects do not vary in.",
                listed(flat, 3, quoted=True),
            )
        outcomes, scored = (
            cohort.outcomes[at][:, varies] for at in (training, cohort.places(split.training))
        )
        score_span = (np.nanmax(scored, 0) - np.nanmin(scored, 0)).tolist()
        low, span = np.nanmin(outcomes, 0), np.nanmax(outcomes, 0) - np.nanmin(outcomes, 0)
        median = np.nanmedian(outcomes, 0)
        spread = np.nanmean(np.abs(outcomes - median), 0)
        observed = float(np.isfinite(outcomes).sum(1).mean())
        penalty = fit_ridge(inputs[training], np.nan_to_num((outcomes - median) / span))[2]
        noise = float(np.sqrt(penalty / len(training)))
        scales = Scales(names, low, span, score_span, median, spread, observed, mean, gain, noise)
        return cls(split.renamed(pseudonyms), encoder, scales, origin), inputs

    @property
    def kind(self) -> str:
        return "methylation" if isinstance(self.encoder, Components) else "survey"

    @cached_property
    def identity(self) -> str:
        """Equal for two preparations that give a network the same inputs and outcomes."""
        centre = self.encoder.mean if isinstance(self.encoder, Components) else self.encoder.median
        described = repr((self.scales.names, self.encoder.names, len(self.scales.input_mean)))
        return hashlib.sha256(
            described.encode() + centre.tobytes() + self.scales.median.tobytes()
        ).hexdigest()

    def columns(self, records: Records) -> Places:
        return _columns(self.encoder.names, records)

    def absent(self, records: Records) -> list[str]:
        """Return the CpGs or questions that ``records`` lacks."""
        return [self.encoder.names[at] for at in np.flatnonzero(self.columns(records) < 0)]

    def doubts(self, records: Records) -> list[tuple[float, str]]:
        """Return, per subject, the share of the inputs that is unknown, and what is amiss in words."""
        return self.encoder.doubts(records, self.columns(records))

    def inputs(self, records: Records, rows: Places) -> Singles:
        """Return the network's inputs for these rows, finding each CpG or question by name."""
        encoded = self.encoder.encode(records, rows, self.columns(records))
        return (encoded - self.scales.input_mean) * np.float32(self.scales.input_gain)

    @cached_property
    def state(self) -> State:
        """Built once, so that a checkpoint holds the tensors once however often it refers to them."""
        state: State = {"kind": self.kind, "origin": asdict(self.origin)}
        if self.split is not None:
            state[PRIVATE] = asdict(self.split)
        for name in ("encoder", "scales"):
            for key, value in vars(getattr(self, name)).items():
                state[f"{name}.{key}"] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        # One text unpickles far faster than 187,000, and the readers leave no NUL in a name.
        return state | {"encoder.names": "\0".join(self.encoder.names)}

    @property
    def public_state(self) -> State:
        return {key: value for key, value in self.state.items() if key != PRIVATE}

    @classmethod
    def from_state(cls, state: State) -> "Preparation":
        state = _upgraded(state)
        plain = {
            key: value.cpu().numpy() if torch.is_tensor(value) else value for key, value in state.items()
        }
        plain["encoder.names"] = state["encoder.names"].split("\0")

        def part(kind: type[_Part], name: str) -> _Part:
            return kind(**{field.name: plain[f"{name}.{field.name}"] for field in fields(kind)})  # type: ignore[arg-type]

        encoder = (
            part(Components, "encoder") if state["kind"] == "methylation" else part(SurveyCode, "encoder")
        )
        roles = state.get(PRIVATE, {})
        split = SubjectSplit(*(roles[role] for role in _ROLES)) if "fit" in roles else None
        return cls(split, encoder, part(Scales, "scales"), Origin(**state["origin"]))


def pseudonyms(subjects: list[str]) -> list[str]:
    return list(map(pseudonym, subjects))


def _upgraded(state: State) -> State:
    """Return release 0.1.0's state, which held ids and answers in the clear, in today's form."""
    if "split.fit" not in state:
        return state
    spreads = dict(zip(state["scales.names"], state["scales.spread"].tolist(), strict=True))
    return state | {
        PRIVATE: {role: pseudonyms(state[f"split.{role}"]) for role in _ROLES},
        "origin": {"seed": state["seed"], "spreads": spreads},
        "scales.score_span": state["scales.span"].tolist(),
        "encoder.answers": [list(map(digest, words)) for words in state.get("encoder.answers", ())],
        "encoder.shrinkage": [_EVEN_SHRINKAGE] * len(state["scales.input_mean"]),
    }


def _columns(names: list[str], records: Records) -> Places:
    if names == records.names:
        return np.arange(len(names))
    names = list(map(probe, names)) if records.methylation else names
    return np.array([-1 if at is None else at for at in match(names, records.names)], dtype=np.intp)


def fit_ridge(inputs: Singles, targets: NDArray[Any]) -> tuple[Doubles, Doubles, float]:
    """Return the weights, offset and penalty of the ridge regression with the least leave-one-out error."""
    from sklearn.linear_model import RidgeCV

    ridge = RidgeCV(INPUT_LENGTH**2 * np.logspace(-4, 2, 25), scoring="neg_mean_absolute_error")
    ridge.fit(inputs.astype(np.float64), targets.astype(np.float64))
    return np.atleast_2d(ridge.coef_).T, np.atleast_1d(ridge.intercept_), float(ridge.alpha_)
