"""A simulated cohort, for trying things out."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.datamodules.health.subject_ids import FileRole
from pstl_lightning.downloads import cache_folder
from pstl_lightning.errors import require_at_least
from pstl_lightning.files import atomic_write

_FACTORS = 8


class SimulatedCohortDataModule(HealthDataModule):
    """Made-up subjects whose answers, betas and outcomes follow the same hidden factors.

    Its files are written to the user's cache folder, where they show the layout that real ones need.

    Example::

        survey, betas = SimulatedCohortDataModule("survey"), SimulatedCohortDataModule("methylation")

    Args:
        table: Which of the cohort's tables are the inputs.
        subjects: The size of the cohort.
        cpgs: The number of CpGs.
    """

    def __init__(
        self,
        table: Literal["survey", "methylation"] = "methylation",
        subjects: int = 600,
        cpgs: int = 1000,
        **kwargs: Any,
    ) -> None:
        require_at_least(20, subjects=subjects, cpgs=cpgs)
        self._sizes, self._folder = (subjects, cpgs), cache_folder() / f"simulated_{subjects}x{cpgs}"
        features, outcomes = (str(self._folder / f"{name}.csv") for name in (table, "outcomes"))
        super().__init__(features=features, outcomes=outcomes, **kwargs)

    def _file(self, option: FileRole) -> Path:
        if not Path(getattr(self, option)).exists():
            for name, table in simulate(*self._sizes).items():
                with atomic_write(self._folder / f"{name}.csv") as partial:
                    table.round(3).to_csv(partial)
        return super()._file(option)


def simulate(subjects: int, cpgs: int) -> dict[str, pd.DataFrame]:
    """Return the ``survey``, the ``outcomes``, and the ``methylation`` with its CpGs in rows."""
    random = np.random.default_rng(0)
    ids = pd.Index([f"simulated{at:05d}" for at in range(subjects)], name="sample_id")
    factors = random.standard_normal((subjects, _FACTORS))

    def noisy(names: list[str], noise: float) -> pd.DataFrame:
        loadings = random.standard_normal((_FACTORS, len(names))) / _FACTORS**0.5
        return pd.DataFrame(factors @ loadings + random.normal(0, noise, (subjects, len(names))), ids, names)

    survey = noisy([f"question_{at + 1}" for at in range(12)], 0.7)
    for column in survey.columns[8:]:
        survey[column] = pd.qcut(survey[column], 3, ["never", "sometimes", "often"])
    logits = 0.3 * noisy([f"cg{at:08d}" for at in range(cpgs)], 3) + random.normal(0, 1.5, cpgs)
    return {
        "survey": survey.mask(random.random(survey.shape) < 0.05),
        "outcomes": 50 + 10 * noisy([f"simulated_{letter}" for letter in "abcde"], 0.4),
        "methylation": expit(logits).T.rename_axis("ID_REF"),
    }
