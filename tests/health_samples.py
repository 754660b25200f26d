"""A small simulated cohort, written in the layouts that labs use."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from pstl_lightning.datamodules.health.cohort import Reading, read_cohort
from pstl_lightning.datamodules.health.subject_ids import IdRules

PLANTED = {"height": {"cg00000003": 1, "cg00000011": -1}, "weight": {"cg00000020": 1, "cg00000027": 1}}


@dataclass
class Study:
    """A row per subject. Each outcome follows its ``PLANTED`` CpGs, and the survey hints at both."""

    folder: Path
    betas: pd.DataFrame
    survey: pd.DataFrame
    outcomes: pd.DataFrame

    @classmethod
    def simulate(cls, folder, subjects=100, cpgs=30, seed=0):
        random = np.random.default_rng(seed)
        ids = pd.Index([f"9{seed}-S{at:03d}" for at in range(subjects)], name="sample_id")
        names = [f"cg{at:08d}" for at in range(cpgs)]
        betas = pd.DataFrame(random.uniform(0.05, 0.95, (subjects, cpgs)).round(4), ids, names)
        signal = {
            name: sum(sign * betas[cpg] for cpg, sign in cpgs.items()) for name, cpgs in PLANTED.items()
        }
        noise = random.normal(0, 0.05, (3, subjects))
        outcomes = pd.DataFrame(
            {"height": 150 + 30 * (signal["height"] + noise[0]), "weight": 5 * (signal["weight"] + noise[1])}
        ).round(3)
        outcomes.iloc[::7, 1] = np.nan
        survey = pd.DataFrame(
            {
                "parent_height": (170 + 10 * (signal["height"] + 3 * noise[2])).round(1),
                "diet": np.where(signal["weight"] > 1, "Rich", "Plain"),
            }
        )
        survey.iloc[::9, 0] = np.nan
        return cls(Path(folder), betas, survey, outcomes).save()

    def save(self):
        """Write the files, the matrix with CpGs in rows and its subjects in another order."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.betas[::-1].T.to_csv(self.folder / "methylation.csv", index_label="ID_REF")
        self.survey.to_csv(self.folder / "survey.csv")
        self.outcomes.to_csv(self.folder / "outcomes.csv")
        return self

    def files(self, features="methylation.csv"):
        return {"features": str(self.folder / features), "outcomes": str(self.folder / "outcomes.csv")}


def read(study, features="methylation.csv", outcomes="outcomes.csv", **options):
    ids = IdRules(**{key: options.pop(key) for key in list(options) if key in IdRules.__annotations__})
    return read_cohort(study.folder / features, study.folder / outcomes, Reading(ids=ids, **options))


def betas_of(cohort):
    return pd.DataFrame(cohort.features.values[cohort.rows], cohort.subjects, cohort.features.names)


def inputs_of(cohort):
    return [name for name in cohort.features.names if name not in cohort.features.unused]
