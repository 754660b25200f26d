import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from pstl_lightning.datamodules.health import encoders
from pstl_lightning.datamodules.health.cohort import Cohort
from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.datamodules.health.splits import split_cohort, split_source
from pstl_lightning.datamodules.health.subject_ids import digest
from pstl_lightning.datamodules.health.table import Records
from pstl_lightning.datamodules.splits.sizes import SplitSizes
from pstl_lightning.errors import InputError
from tests.health_samples import Study


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=60)


def ids(count, first=0):
    return [f"S{at:04d}" for at in range(first, first + count)]


def cohort(count, first=0, family=1):
    """A cohort of nothing but ids, in which each ``family`` consecutive numbers are related."""
    names, families = ids(count, first), [at // family for at in range(first, first + count)]
    records, nothing = Records("file", names, [], np.empty((count, 0))), np.empty((count, 0))
    return Cohort(
        names, records, np.arange(count), records, [], nothing, {"family": [*map(str, families)]}, families
    )


@pytest.mark.parametrize(
    ("subjects", "options", "sizes"),
    [
        (660, ("limited", None, None), (360, 40, 40, 260)),
        (100, ("limited", None, None), (72, 8, 20, 20)),
        (660, ("enough", None, None), (475, 53, 132, 132)),
        (660, ("limited", 50, 100), (45, 5, 100, 610)),
    ],
)
def test_split_sizes(subjects, options, sizes):
    split = split_cohort(SplitSizes(*options, 0.1), cohort(subjects), 3)
    assert tuple(map(len, (split.fit, split.val, split.test, split.held_out))) == sizes
    assert sorted(split.training + split.held_out) == ids(subjects)


@settings(max_examples=40, deadline=None)
@given(
    *[st.integers(100, 700)] * 2,
    st.integers(0, 800),
    st.sampled_from(["limited", "enough"]),
    st.integers(1, 7),
)
def test_a_source_never_learns_from_families_that_the_target_validates_or_holds_out(
    ours, theirs, shift, split, family
):
    leader = cohort(ours, 0, family)
    target = split_cohort(SplitSizes("limited", None, None, 0.1), leader, 0)
    source = split_source(
        SplitSizes(split, None, None, 0.1), cohort(theirs, shift, family), 0, leader, target
    )

    def families(subjects):
        return {int(name[1:]) // family for name in subjects}

    for learner in (source, target):
        assert not families(learner.training) & families(target.held_out + learner.held_out)
        assert not families(learner.fit) & families(target.val + learner.val)
    assert len(set(source.training + source.held_out)) == len(source.training + source.held_out)
    assert source.val


def test_too_few_groups_are_refused():
    with pytest.raises(InputError, match=r"2 group.*finer group"):
        split_cohort(SplitSizes("limited", None, None, 0.1), cohort(60, family=30), 0)


@pytest.mark.parametrize("told", ["target", "source"])
def test_a_group_given_to_one_of_a_pair_binds_both(study, told):
    study.outcomes["home"] = np.arange(60) % 20
    study.betas = study.betas[:45]
    study.save()
    pair = {
        name: HealthDataModule(**study.files(file), group="home" if name == told else None)
        for name, file in (("target", "methylation.csv"), ("source", "survey.csv"))
    }
    pair["target"].pair_with(pair["source"])
    held_out = set(study.outcomes.home[pair["target"].split.held_out])
    assert not any(held_out & set(study.outcomes.home[data.split.training]) for data in pair.values())


def test_the_group_of_a_source_whose_files_are_gone_still_binds_the_target(study):
    study.outcomes["home"] = np.arange(60) % 20
    target = HealthDataModule(**study.save().files())
    target.pair_with(HealthDataModule(**study.files("gone.csv"), group="home"))
    target.setup("fit")
    homes = study.outcomes.home
    assert not set(homes[target.split.held_out]) & set(homes[target.split.training])


def test_a_source_joined_by_another_id_column_holds_out_the_same_subjects(study):
    study.outcomes["array_id"] = [f"A{at}" for at in range(60, 0, -1)]
    study.betas.index = study.outcomes["array_id"]
    target, source = HealthDataModule(**study.save().files()), HealthDataModule(**study.files("survey.csv"))
    target.pair_with(source)
    assert list(study.outcomes.array_id[source.split.held_out]) == target.split.held_out


def test_a_paired_source_of_the_same_subjects_has_the_targets_split(study):
    target, source = (
        HealthDataModule(**study.files()),
        HealthDataModule(**study.files("survey.csv"), split_seed=5),
    )
    target.pair_with(source)
    source.setup("fit")
    assert source.split == target.split


@pytest.mark.parametrize("cpgs", [30, 700])
def test_components_are_scikit_learns_on_the_fitted_subjects(tmp_path, cpgs, monkeypatch):
    monkeypatch.setattr(encoders, "_VALUES_PER_BLOCK", 1)
    study = Study.simulate(tmp_path, subjects=60, cpgs=cpgs)
    study.betas.iloc[::5, 2] = np.nan
    data = HealthDataModule(**study.save().files())
    filled = study.betas.fillna(study.betas.loc[data.split.fit].mean())
    pca = PCA(min(cpgs, 42), svd_solver="full").fit(filled.loc[data.split.fit])
    expected = pca.transform(filled.loc[data.split.held_out])
    found = data.arrays("held_out")[0] / data.preparation.scales.input_gain
    np.testing.assert_allclose(found * np.sign((found * expected).sum(0)), expected, atol=2e-3)


@pytest.mark.parametrize("features", ["methylation.csv", "survey.csv"])
@pytest.mark.parametrize(("role", "scoring"), [("held_out", set()), ("val", {"scales.score_span", "origin"})])
def test_only_fitted_subjects_shape_the_preparation(study, features, role, scoring):
    data = HealthDataModule(**study.files(features))
    before, others = data.state_dict(), getattr(data.split, role)
    study.betas.loc[others] = 1 - study.betas.loc[others]
    study.outcomes.loc[others] *= 100
    study.survey.loc[others] = [1e6, "Unheard of"]
    after = HealthDataModule(**study.save().files(features)).state_dict()
    same = {
        key
        for key, it in before.items()
        if (it.equal(after[key]) if torch.is_tensor(it) else it == after[key])
    }
    assert before.keys() - same == scoring


def test_a_survey_is_coded_as_numbers_and_common_answers(study):
    study.survey["visit"] = [f"{1950 + at}-01-02" for at in range(60)]
    study.survey["comment"] = ["none" if at % 8 == 0 else f"my own words, {at}" for at in range(60)]
    study.survey["copies"] = [">6" if at % 4 == 0 else at for at in range(60)]
    data = HealthDataModule(**study.save().files("survey.csv"))
    code = data.preparation.encoder
    assert dict(zip(code.names, code.answers, strict=True)) == {
        "copies": [digest(">6")],
        "diet": [digest("plain"), digest("rich")],
        "parent_height": [digest("")],
    }
    heights = study.survey.loc[data.split.fit, "parent_height"]
    assert np.corrcoef(data.arrays("fit")[0][:, 4], heights.fillna(heights.median()))[0, 1] > 0.99999

    study.survey.iloc[::2, 1] = study.survey["diet"][::2].str.upper() + " "
    study.survey = study.survey[study.survey.columns[::-1]]
    retyped = HealthDataModule(**study.save().files("survey.csv"))
    np.testing.assert_array_equal(retyped.arrays("held_out")[0], data.arrays("held_out")[0])


def test_a_saved_state_overrides_the_seed_even_after_setup(study, tmp_path):
    first = HealthDataModule(**study.files(), split_seed=1)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second = HealthDataModule(**study.files(), split_seed=2, components=3)
    second.setup("fit")
    second.test_dataloader()
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for part in ("val", "test", "held_out"):
        for ours, theirs in zip(first.arrays(part), second.arrays(part), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_another_cohort_is_held_out_whole(study, tmp_path):
    other = HealthDataModule(**Study.simulate(tmp_path / "other", subjects=15, seed=1).files())
    other.load_state_dict(HealthDataModule(**study.files()).state_dict())
    assert len(other.test_dataloader().dataset) == 15
    with pytest.raises(InputError, match="none of the checkpoint's val subjects"):
        other.val_dataloader()


def test_noise_depends_on_the_epoch_alone_and_spares_validation(study):
    data = HealthDataModule(**study.files())

    def epoch(number):
        loader = data.train_dataloader()
        loader.sampler.set_epoch(number)
        return loader.dataset.inputs

    assert torch.equal(epoch(3), epoch(3))
    noise = epoch(4) - torch.from_numpy(data.arrays("fit")[0])
    assert noise.std() == pytest.approx(data.input_noise * data.preparation.scales.noise, rel=0.1)
    assert not torch.equal(epoch(3), epoch(4))
    np.testing.assert_array_equal(next(iter(data.val_dataloader()))[0], data.arrays("val")[0])


def test_unpredictable_outcomes_get_more_noise(study):
    clear = HealthDataModule(**study.files()).preparation.scales.noise
    study.outcomes[:] = np.random.default_rng(0).normal(size=study.outcomes.shape)
    assert HealthDataModule(**study.save().files()).preparation.scales.noise > 2 * clear


def new_subjects(study, betas, trained="methylation.csv", **options):
    betas.to_csv(study.folder / "new.csv")
    data = HealthDataModule(str(study.folder / "new.csv"), **options)
    data.setup("predict")
    data.load_state_dict(HealthDataModule(**study.files(trained)).state_dict())
    return data.predict_dataloader().dataset


def test_new_subjects_cpgs_are_matched_by_name(study):
    expected = new_subjects(study, study.betas[:3])
    shuffled = study.betas[:3].assign(cg99999999=0.5).rename(columns=str.upper).T[::-1]
    found = new_subjects(study, shuffled)
    assert found.sample_ids == list(study.betas.index[:3])
    torch.testing.assert_close(found.inputs, expected.inputs)
    torch.testing.assert_close(new_subjects(study, study.betas[:1].T).inputs, expected.inputs[:1])


def test_a_model_of_one_array_reads_the_others_probe_names(study):
    expected = new_subjects(study, study.betas).inputs
    torch.testing.assert_close(new_subjects(study, study.betas.add_suffix("_TC21")).inputs, expected)
    study.betas.add_suffix("_BC11").to_csv(study.folder / "epicv2.csv")
    torch.testing.assert_close(new_subjects(study, study.betas, "epicv2.csv").inputs, expected)


@pytest.mark.parametrize("absent", [True, False])
def test_missing_cpgs_do_not_pull_a_subject_toward_the_average(tmp_path, absent):
    study, random = Study.simulate(tmp_path, subjects=60, cpgs=500), np.random.default_rng(0)
    signal = random.normal(size=(60, 8)) @ random.normal(0, 0.03, (8, 500))
    study.betas[:] = 0.5 + signal + random.normal(0, 0.01, signal.shape)
    whole = new_subjects(study.save(), study.betas).inputs
    part = study.betas.iloc[:, 100:]
    found = new_subjects(study, part if absent else part.reindex_like(study.betas))
    assert (found.inputs * whole).sum() / whole.square().sum() == pytest.approx(1, abs=0.02)
    assert set(found.warnings) == {"lacks 100 of 500 CpGs"}


def test_absent_cpgs_are_reported_and_too_many_refused(study, caplog):
    assert not new_subjects(study, study.betas).warnings
    assert new_subjects(study, study.betas.iloc[:, 1:])[0][2] == "lacks 1 of 30 CpGs"
    assert "1 of the checkpoint's 30 CpGs (3.3%) are absent, such as 'cg00000000'" in caplog.text
    with pytest.raises(InputError, match=r"10 of the checkpoint's 30 CpGs.*max_absent"):
        new_subjects(study, study.betas.iloc[:, 10:])
    assert len(new_subjects(study, study.betas.iloc[:, 10:], max_absent=0.4)) == 60


def test_a_failed_array_or_a_survey_is_not_predicted(study):
    failed = study.betas.copy()
    failed.iloc[4, 2:] = np.nan
    found = new_subjects(study, failed)
    assert found.inputs.isnan().any(1).nonzero().tolist() == [[4]]
    assert found.warnings[4] == "not predicted; lacks 28 of 30 CpGs"
    with pytest.raises(InputError, match="is a survey, but the network was trained on methylation"):
        new_subjects(study, study.survey)


@pytest.mark.parametrize("spelling", [("Y", "N"), ("TRUE", "False")])
def test_spellings_of_yes_and_no_are_one_answer(study, spelling):
    study.survey["smoker"] = ["yes", "no", "no"] * 20
    expected = new_subjects(study.save(), study.survey, "survey.csv")
    found = new_subjects(study, study.survey.assign(smoker=[*spelling, spelling[1]] * 20), "survey.csv")
    assert found.inputs.equal(expected.inputs) and not found.warnings


def test_a_survey_coded_otherwise_is_neither_scored_nor_predicted(study):
    state = HealthDataModule(**study.files("survey.csv")).state_dict()
    recoded = study.survey.assign(diet=["R", "P"] * 30)
    with pytest.raises(InputError, match="no subject has enough"):
        new_subjects(study, recoded.assign(parent_height="tall"), "survey.csv")
    recoded.to_csv(study.folder / "recoded.csv")
    data = HealthDataModule(**study.files("recoded.csv"))
    data.load_state_dict(state)
    with pytest.raises(InputError, match="none of the answers to 'diet'"):
        data.test_dataloader()


def test_predictions_are_keyed_by_the_column_that_training_joined_on(study):
    study.survey = study.survey.rename_axis("child").reset_index().set_axis(pd.Index(ids(60), name="form_id"))
    assert new_subjects(study.save(), study.survey, "survey.csv").sample_ids == list(study.betas.index)


def test_the_lists_account_for_every_subject_and_column(study):
    study.survey = study.survey[1:].assign(copy=study.outcomes.height, same=1)
    study.outcomes["remark"] = "fine"
    data = HealthDataModule(**study.save().files("survey.csv"))
    data.train_dataloader()
    data.write_lists(study.folder)
    subjects, columns = (
        pd.read_csv(study.folder / name).fillna("") for name in ("subjects.csv", "columns.csv")
    )
    assert sorted(subjects.subject) == list(study.outcomes.index)
    assert sorted(subjects.subject[subjects.use == "validation"]) == sorted(data.split.val)
    assert subjects.iloc[-1].tolist() == ["data", "outcomes", "90-S000", "left out", "not in the features"]
    assert dict(zip(columns.column, columns.use + " " + columns.reason, strict=True)) == {
        "sample_id": "ids ",
        **dict.fromkeys(["diet", "parent_height"], "input "),
        **dict.fromkeys(["height", "weight"], "outcome "),
        "copy": "left out a copy of the outcome height",
        "same": "left out constant, or free text",
        "remark": "left out no numbers",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_size": 400}, "60 subjects are labelled, too few to train on 400"),
        ({"components": 0}, "components is 0"),
        ({"val_split": 0}, "val_split"),
        ({"outcomes": None}, "outcomes: give"),
        ({"features": "nowhere.csv"}, "features: nowhere.csv does not exist"),
        ({"outcome_columns": ["bmi"]}, "outcome_columns.*'bmi'"),
        ({"id_column": "barcode"}, "id_column.*'barcode'"),
        ({"id_column": {"outcomes": "barcode"}}, "id_column.*'barcode'"),
        ({"sep": ";;"}, "sep is one character"),
        ({"header": 0}, "header.*count from 1"),
        ({"group": "("}, "group"),
        ({"id_pattern": "("}, "id_pattern"),
    ],
)
def test_a_bad_option_is_named(study, options, message):
    with pytest.raises(InputError, match=message):
        HealthDataModule(**study.files() | options).setup("fit")


def test_the_training_data_names_its_subjects_and_numbers_their_groups(study):
    study.outcomes["home"] = np.arange(60) % 20
    subjects = HealthDataModule(**study.save().files(), group="home").train_dataloader().dataset
    known = study.outcomes.loc[subjects.sample_ids]
    assert [float(outcomes[0]) for _, outcomes in subjects] == pytest.approx(list(known.height))
    pairs = set(zip(known.home, subjects.sample_groups, strict=True))
    assert len(pairs) == known.home.nunique() == len(set(subjects.sample_groups)) < len(subjects)
