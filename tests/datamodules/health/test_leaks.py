import numpy as np
import pandas as pd
import pytest

from pstl_lightning.errors import InputError
from tests.health_samples import Study, inputs_of, read


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=60, cpgs=200)


COPIES = {
    "Height": lambda height: height.sample(frac=1, random_state=0).to_numpy(),
    "Stature (cm)": lambda height: height,
    "inches": lambda height: (height / 2.54).round(),
    "log": lambda height: -np.log(height).round(3),
    "with gaps": lambda height: height[::2],
    "with typing errors": lambda height: height + 30 * (np.arange(60) < 4),
    "tall": lambda height: np.where(height > 150, "case", "control"),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_an_outcome_is_no_input(study, name, caplog):
    study.outcomes["status"] = (study.outcomes.height > 150).astype(int)
    study.survey[name] = COPIES[name](study.outcomes.height)
    assert inputs_of(read(study.save(), "survey.csv")) == ["parent_height", "diet"]
    assert "a copy of the outcome" in caplog.text


def test_a_strong_predictor_is_no_copy(study):
    study.outcomes["cotinine"] = np.where(study.survey.diet == "Rich", 200, 5) + np.arange(60) / 10
    study.survey["last year"] = study.outcomes.height + np.random.default_rng(0).normal(0, 1, 60)
    study.survey["smoker"] = (study.survey.diet == "Rich").astype(int)
    assert inputs_of(read(study.save(), "survey.csv")) == list(study.survey)


def test_an_outcome_among_the_cpgs_is_no_input(study):
    study.betas["share"] = study.outcomes.height / 250
    assert inputs_of(read(study.save())) == list(study.betas)[:-1]


def together(cohort):
    members = pd.Series(range(len(cohort.groups))).groupby(cohort.groups).agg(list)
    return [group for group in members if len(group) > 1]


@pytest.mark.parametrize("copies", [[[3, 40]], [[at, at + 30] for at in range(30)], [list(range(14))]])
def test_near_identical_profiles_form_a_group(study, copies):
    assert not together(read(study))
    for first, *others in copies:
        noise = np.random.default_rng(first).normal(0, 0.02, (len(others), 200))
        study.betas.iloc[others] = study.betas.iloc[first].to_numpy() + noise
    study.betas.iloc[3, :5] = np.nan
    assert together(read(study.save())) == copies


def test_groups_come_from_a_column_or_a_pattern(study):
    study.outcomes["home"] = [7, 7, None, None, *range(100, 156)]
    cohort = read(study.save(), group="home")
    assert (together(cohort), cohort.outcome_names) == ([[0, 1]], ["height", "weight"])
    assert together(read(study, group=r"(.*)\d")) == [list(range(at, at + 10)) for at in range(0, 60, 10)]
    with pytest.raises(InputError, match="group: 'house' is no column"):
        read(study, group="house")


def test_samples_of_one_patient_stay_together_unasked(study):
    study.outcomes["Patient ID"] = [f"P{at // 2}" for at in range(60)]
    assert together(read(study.save())) == [[at, at + 1] for at in range(0, 60, 2)]


def test_a_few_donors_with_many_samples_stay_together_but_a_familys_size_is_no_group(study):
    study.outcomes["family"] = [1 + at % 5 for at in range(60)]
    study.outcomes["donor"] = [f"{'Dd'[at % 2]}{at // 10}" for at in range(60)]
    assert together(read(study.save())) == [list(range(at, at + 10)) for at in range(0, 60, 10)]
