import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from pstl_lightning.datamodules.health import encoders
from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.datamodules.health.splits import SplitSizes
from pstl_lightning.errors import InputError
from tests.health_samples import Study


@pytest.fixture
def study(tmp_path):
    return Study.simulate(tmp_path, subjects=60)


def ids(count, first=0):
    return [f"S{at:04d}" for at in range(first, first + count)]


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
    split = SplitSizes(*options, 0.1).draw(ids(subjects), 3, "file")
    assert tuple(map(len, (split.fit, split.val, split.test, split.held_out))) == sizes
    assert sorted(split.training + split.held_out) == ids(subjects)


@given(
    st.integers(100, 700), st.integers(100, 700), st.integers(0, 800), st.sampled_from(["limited", "enough"])
)
def test_a_source_never_learns_from_whom_the_target_validates_or_holds_out(ours, theirs, shift, split):
    target = SplitSizes("limited", None, None, 0.1).draw(ids(ours), 0, "target")
    source = SplitSizes(split, None, None, 0.1).follow(target, ids(theirs, shift), 0, "source")
    assert not set(source.training) & set(target.held_out)
    assert not set(source.fit) & set(target.val)
    assert len(set(source.training + source.held_out)) == len(source.training + source.held_out)
    assert source.val


def test_a_paired_source_of_the_same_subjects_has_the_targets_split(study):
    target, source = (
        HealthDataModule(**study.files()),
        HealthDataModule(**study.files("survey.csv"), split_seed=5),
    )
    target.pair_with(source)
    source.setup("fit")
    assert source.split == target.split


@pytest.mark.parametrize("cpgs", [30, 700])
def test_components_are_scikit_learns_on_the_training_subjects(tmp_path, cpgs, monkeypatch):
    monkeypatch.setattr(encoders, "_VALUES_PER_BLOCK", 1)
    study = Study.simulate(tmp_path, subjects=60, cpgs=cpgs)
    study.betas.iloc[::5, 2] = np.nan
    data = HealthDataModule(**study.save().files())
    filled = study.betas.fillna(study.betas.loc[data.split.training].mean())
    pca = PCA(min(cpgs, 47), svd_solver="full").fit(filled.loc[data.split.training])
    expected = pca.transform(filled.loc[data.split.held_out])
    found = data.arrays("held_out")[0] / data.preparation.scales.input_gain
    np.testing.assert_allclose(found * np.sign((found * expected).sum(0)), expected, atol=2e-3)


@pytest.mark.parametrize("features", ["methylation.csv", "survey.csv"])
def test_held_out_subjects_leave_no_trace_in_the_preparation(study, features):
    before = HealthDataModule(**study.files(features)).state_dict()
    held_out = before["split.held_out"]
    study.betas.loc[held_out] = 0.5
    study.outcomes.loc[held_out] *= 100
    study.survey.loc[held_out] = [1e6, "Unheard of"]
    after = HealthDataModule(**study.save().files(features)).state_dict()
    for key, value in before.items():
        assert torch.equal(value, after[key]) if torch.is_tensor(value) else value == after[key], key


def test_a_survey_is_coded_as_numbers_and_common_answers(study):
    study.survey["visit"] = [f"{1950 + at}-01-02" for at in range(60)]
    study.survey["copies"] = [">6" if at % 4 == 0 else at for at in range(60)]
    data = HealthDataModule(**study.save().files("survey.csv"))
    code = data.preparation.encoder
    assert dict(zip(code.names, code.answers, strict=True)) == {
        "copies": [">6"],
        "diet": ["plain", "rich"],
        "parent_height": [""],
    }
    heights = study.survey.loc[data.split.training, "parent_height"]
    assert np.corrcoef(data.arrays("training")[0][:, 4], heights.fillna(heights.median()))[0, 1] > 0.99999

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


def new_subjects(study, betas, **options):
    betas.to_csv(study.folder / "new.csv")
    data = HealthDataModule(str(study.folder / "new.csv"), **options)
    data.setup("predict")
    data.load_state_dict(HealthDataModule(**study.files()).state_dict())
    return data.predict_dataloader().dataset


def test_new_subjects_cpgs_are_matched_by_name(study):
    expected = new_subjects(study, study.betas[:3])
    shuffled = study.betas[:3].assign(cg99999999=0.5).rename(columns=str.upper).T[::-1]
    found = new_subjects(study, shuffled)
    assert found.labels == list(study.betas.index[:3])
    torch.testing.assert_close(found.inputs, expected.inputs)
    torch.testing.assert_close(new_subjects(study, study.betas[:1].T).inputs, expected.inputs[:1])


def test_absent_cpgs_are_reported_and_too_many_refused(study, caplog):
    training = HealthDataModule(**study.files()).split.training
    filled = study.betas.assign(cg00000000=study.betas.loc[training, "cg00000000"].mean())
    torch.testing.assert_close(
        new_subjects(study, study.betas.iloc[:, 1:]).inputs, new_subjects(study, filled).inputs
    )
    assert "1 of the checkpoint's 30 CpGs (3.3%) are absent, such as 'cg00000000'" in caplog.text
    with pytest.raises(InputError, match=r"10 of the checkpoint's 30 CpGs.*max_absent"):
        new_subjects(study, study.betas.iloc[:, 10:])
    assert len(new_subjects(study, study.betas.iloc[:, 10:], max_absent=0.4)) == 60


def test_a_failed_array_or_a_survey_is_not_predicted(study):
    failed = study.betas.copy()
    failed.iloc[4, 2:] = np.nan
    with pytest.raises(InputError, match=r"1 subject.*'90-S004'"):
        new_subjects(study, failed)
    with pytest.raises(InputError, match="is a survey, but the network was trained on methylation"):
        new_subjects(study, study.survey)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_size": 400}, "60 subjects have outcomes, too few to train on 400"),
        ({"components": 0}, "components must"),
        ({"val_split": 0}, "val_split"),
        ({"outcomes": None}, "outcomes: give"),
        ({"features": "nowhere.csv"}, "features: nowhere.csv does not exist"),
        ({"outcome_columns": ["bmi"]}, "outcome_columns.*'bmi'"),
        ({"id_column": "barcode"}, "id_column.*'barcode'"),
        ({"id_pattern": "("}, "id_pattern"),
    ],
)
def test_a_bad_option_is_named(study, options, message):
    with pytest.raises(InputError, match=message):
        HealthDataModule(**study.files() | options).setup("fit")
