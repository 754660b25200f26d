import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning import Trainer, seed_everything
from sklearn.linear_model import LinearRegression

from pstl_lightning import Greedy, ParameterSearch, Subspace, cli
from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.modules.outcome_regressor.module import OutcomeRegressor
from tests.health_samples import PLANTED, Study

SMALL_LSTM = {"network": "lstm", "hidden_size": 8, "layers": 2}


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", enable_checkpointing=False, num_sanity_val_steps=0, **quiet, **options)


def adapted(data, **options):
    module = OutcomeRegressor(**options)
    module.adapt_to(data)
    return module.eval()


def predictions(module, data, part="held_out"):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(data.arrays(part)[0])).numpy()


def mae(module, data):
    return trainer().test(module, datamodule=data, verbose=False)[0]["test_mae"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study.simulate(tmp_path_factory.mktemp("study"), subjects=150)


@pytest.fixture(scope="module")
def trained(study):
    """A module fitted in a plain Trainer, its data and its checkpoint."""
    module, data = OutcomeRegressor(), HealthDataModule(**study.files(), split_seed=7)
    fitting = trainer(max_epochs=30)
    fitting.fit(module, datamodule=data)
    fitting.save_checkpoint(study.folder / "trained.ckpt")
    return module, data, study.folder / "trained.ckpt"


def test_the_metrics_are_those_of_a_plain_calculation(study, trained):
    module, data, _ = trained
    training, true = study.outcomes.loc[data.split.training], study.outcomes.loc[data.split.test]
    assert true.isna().any(axis=None)
    errors = (true - predictions(module, data, "test")).abs()
    logged = trainer().test(module, datamodule=data, verbose=False)[0]
    assert logged == pytest.approx(
        {
            "test_mae": np.nanmean(errors / (training.max() - training.min())),
            "test_mae/height": errors["height"].mean(),
            "test_mae/weight": errors["weight"].mean(),
        },
        rel=1e-4,
    )
    assert logged["test_mae"] < 0.4 * module.run_baseline("median", data, study.folder)["test"]


def test_a_missing_outcome_gives_no_loss_and_no_gradient(study):
    data = HealthDataModule(**study.files())
    module = adapted(data)
    inputs, outcomes = next(iter(data.val_dataloader()))
    outcomes[:, 1] = outcomes[0, 0] = torch.nan
    fitness = module.search_fitness((inputs, outcomes))
    fitness.sum().backward()
    assert fitness[0] == 0 < fitness[1:].min()
    assert (
        module.network.head.weight.grad[1].abs().max() == 0 < module.network.head.weight.grad[0].abs().max()
    )


def test_a_checkpoint_brings_its_own_split_and_components(study, trained):
    module, data, path = trained
    assert "encoder.loadings" in torch.load(path, weights_only=True)["HealthDataModule"]
    other = {**study.files(), "split_seed": 1}
    restored = trainer().test(
        OutcomeRegressor(), datamodule=HealthDataModule(**other), ckpt_path=path, verbose=False
    )
    loaded = mae(OutcomeRegressor.load_from_checkpoint(path), HealthDataModule(**other))
    assert restored[0]["test_mae"] == loaded == mae(module, data)


def test_weights_that_know_the_test_subjects_are_refused(study, trained):
    with pytest.raises(InputError, match=r"trained on \d+ of the held-out subjects.*split_seed: 7"):
        OutcomeRegressor.load_from_checkpoint(trained[2]).adapt_to(HealthDataModule(**study.files()))


def test_a_resumed_fit_ends_bit_for_bit_alike(study, tmp_path):
    def fit(epochs, start=None):
        seed_everything(0, verbose=False)
        module, fitting = OutcomeRegressor(hidden_size=16), trainer(max_epochs=epochs)
        fitting.fit(module, datamodule=HealthDataModule(**study.files()), ckpt_path=start)
        fitting.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    fit(2)
    torch.testing.assert_close(fit(4, tmp_path / "2.ckpt"), fit(4), rtol=0, atol=0)


def test_a_survey_network_reads_methylation_without_its_outcomes(study, tmp_path):
    def zero_shot(files):
        target, source = HealthDataModule(**files), HealthDataModule(**study.files("survey.csv"))
        target.pair_with(source)
        module = OutcomeRegressor(hidden_size=32, learning_rate=0.03)
        trainer(max_epochs=15).fit(module, datamodule=source)
        module.adapt_to(target)
        return module, target

    module, target = zero_shot(study.files())
    assert mae(module, target) < 0.75 * module.run_baseline("median", target, tmp_path)["test"]
    study.outcomes.set_axis(study.outcomes.index[::-1]).to_csv(tmp_path / "shuffled.csv")
    blind, _ = zero_shot(study.files() | {"outcomes": str(tmp_path / "shuffled.csv")})
    torch.testing.assert_close(blind.network.state_dict(), module.network.state_dict())
    before = predictions(module, target)
    module.adapt_to(target)
    np.testing.assert_array_equal(predictions(module, target), before)


def test_another_cohort_keeps_the_network_and_its_outputs_by_name(trained, tmp_path):
    other = Study.simulate(tmp_path, subjects=100, seed=1)
    other.outcomes = other.outcomes.assign(bmi=range(100))[["bmi", "height"]]
    data, module = HealthDataModule(**other.save().files()), OutcomeRegressor.load_from_checkpoint(trained[2])
    module.adapt_to(data)
    assert module.outcomes == ["bmi", "height"]
    assert np.corrcoef(predictions(module, data)[:, 1], data.arrays("held_out")[1][:, 1])[0, 1] > 0.9


def test_the_thesis_network_has_its_sizes_and_reads_both_inputs(study):
    source, target = HealthDataModule(**study.files("survey.csv")), HealthDataModule(**study.files())
    module = adapted(source, network="lstm")
    assert [layer.hidden_size for layer in module.network.layers] == [512] * 4
    assert (module.network.dropout.p, module.learning_rates) == (0.2, (0.001,))
    before = module.network.state_dict()
    module.adapt_to(target)
    torch.testing.assert_close(module.network.state_dict(), before)
    assert module.network(torch.zeros(3, 500)).shape == predictions(module, target)[:3].shape == (3, 2)


@pytest.mark.parametrize(("strategy", "generations"), [(Greedy, 15), (Subspace, 30)])
def test_the_search_reaches_lstm_weights(study, strategy, generations):
    data = HealthDataModule(**study.files())
    module = adapted(data, **SMALL_LSTM).train()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    batch = [torch.from_numpy(part).float() for part in data.arrays("fit")]
    start = module.eval().search_fitness(batch).mean()
    trainer(max_epochs=generations, callbacks=[ParameterSearch(strategy(), seed=0)]).fit(
        module, datamodule=data
    )
    assert any(
        ".layers." in name and not value.equal(before[name]) for name, value in module.state_dict().items()
    )
    assert module.eval().search_fitness(batch).mean() < start


@pytest.mark.parametrize("options", [{}, SMALL_LSTM])
def test_mixed_precision_keeps_the_outcomes_digits(study, options):
    module, data = OutcomeRegressor(**options), HealthDataModule(**study.files())
    mixed = trainer(max_epochs=1, precision="bf16-mixed")
    mixed.fit(module, datamodule=data)
    assert mixed.test(module, datamodule=data, verbose=False)[0]["test_mae"] == pytest.approx(
        mae(module, data), 0.01
    )


def test_the_ranking_finds_planted_cpgs_among_more_cpgs_than_subjects(tmp_path):
    study = Study.simulate(tmp_path, subjects=250, cpgs=600)
    module, data = OutcomeRegressor(hidden_size=64), HealthDataModule(**study.files())
    trainer(max_epochs=20).fit(module, datamodule=data)
    module.conclude(data, tmp_path)
    ranking = pd.read_csv(tmp_path / "cpg_ranking.csv")
    for outcome, planted in PLANTED.items():
        top = ranking[(ranking.outcome == outcome) & (ranking["rank"] <= 2)]
        assert dict(zip(top.cpg, np.sign(top.effect), strict=True)) == planted


def test_effects_are_in_the_outcomes_units_and_names_stay_text(tmp_path):
    study = Study.simulate(tmp_path, subjects=150)
    study.outcomes.columns = ["=1+1", r"$\bad{$"]
    module, data = OutcomeRegressor(), HealthDataModule(**study.save().files())
    trainer(max_epochs=30).fit(module, datamodule=data)
    assert list(module.conclude(data, tmp_path)["outcome_mae"]) == list(study.outcomes)
    first = pd.read_csv(tmp_path / "cpg_ranking.csv").iloc[0]
    assert first.outcome == "'=1+1"
    assert abs(first.effect) == pytest.approx(30 * study.betas[first.cpg].std(), rel=0.2)
    assert {path.name for path in tmp_path.glob("*.png")} == {"cpg_ranking.png", "predicted.png"}


def test_baselines_against_regressions_on_the_raw_betas(study, tmp_path):
    data = HealthDataModule(**study.files())
    found = {
        name: OutcomeRegressor().run_baseline(name, data, tmp_path) for name in OutcomeRegressor.baselines
    }
    for name in study.outcomes:
        known, true = (
            study.outcomes.loc[data.split.training, name].dropna(),
            study.outcomes.loc[data.split.held_out, name],
        )
        line = (
            LinearRegression().fit(study.betas.loc[known.index], known).predict(study.betas.loc[true.index])
        )
        assert found["linear"]["outcome_mae"][name] == pytest.approx((true - line).abs().mean(), rel=1e-3)
        assert found["median"]["outcome_mae"][name] == pytest.approx((true - known.median()).abs().mean())
    assert found["ridge"]["test"] < found["logistic"]["test"] < 0.6 * found["median"]["test"]


@pytest.mark.parametrize(
    ("cohort", "published"),
    [
        ("tcga_brca", {"median": 0.1281, "linear": 0.2377, "ridge": 0.1158}),
        ("gse74193_brain", {"median": 0.1245, "linear": 0.0260, "ridge": 0.0261}),
    ],
)
def test_baselines_give_the_cohorts_reference_errors(real_data, tmp_path, cohort, published):
    files = [str(real_data / "health" / cohort / name) for name in ("methylation.csv.gz", "outcomes.csv")]
    splits = [HealthDataModule(*files, split_seed=seed) for seed in range(5)]
    for name, expected in published.items():
        scores = [OutcomeRegressor().run_baseline(name, data, tmp_path)["test"] for data in splits]
        assert np.mean(scores) == pytest.approx(expected, abs=4e-4), name


@pytest.mark.parametrize("options", [{"network": "gru"}, {"layers": 0}, {"dropout": 1}, {"learning_rate": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        OutcomeRegressor(**options)


def test_the_commands_from_compare_to_predictions(study, tmp_path, capsys):
    settings = {
        "model": {"class_path": "OutcomeRegressor", "init_args": {"hidden_size": 16, "learning_rate": 0.03}},
        "source": {"class_path": "HealthDataModule", "init_args": study.files("survey.csv")},
        "data": {"class_path": "HealthDataModule", "init_args": study.files()},
        "trainer": {"max_epochs": 10},
        "stages": {"search": {"max_epochs": 5}},
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(settings))

    def call(command, *args):
        capsys.readouterr()
        cli.main([command, "--config", str(tmp_path / "task.yaml"), *map(str, args)])
        return capsys.readouterr().out

    def scores(folder):
        runs = json.loads((tmp_path / folder / "results.json").read_text())["runs"]
        return {(run["method"], run["strategy"]): run["test_full"] for run in runs}

    call("compare", "--seeds", 1, "--seed_everything", 3, "--output", tmp_path / "all")
    found = scores("all")
    median = found.pop(("median", None))
    assert len(found) == 10
    assert max(found.values()) < median

    checkpoint = tmp_path / "all/seed3/finetune/target/model.ckpt"
    assert json.loads(call("test", "--ckpt_path", checkpoint))["test_full"] == found["finetune", None]

    new = Study.simulate(tmp_path / "new", subjects=8, seed=1)
    features = ("--data.features", new.files()["features"])
    call("predict", "--ckpt_path", checkpoint, *features, "--output", tmp_path / "new.csv")
    predicted = pd.read_csv(tmp_path / "new.csv", index_col="sample_id")
    assert list(predicted) == ["height", "weight"]
    assert (predicted.height - new.outcomes.height).abs().mean(skipna=False) < 4

    exported = tmp_path / "source.safetensors"
    call("export", "--ckpt_path", next(tmp_path.glob("all/seed3/**/source/model.ckpt")), "--output", exported)
    again = ("--method", "zero_shot", "--seed_everything", 3, "--output", tmp_path / "again")
    call("fit", "--source_weights", exported, *again)
    assert scores("again")["zero_shot", None] == found["zero_shot", None]


def test_training_after_a_search_starts_from_the_same_function_with_even_layers(trained):
    module, data = OutcomeRegressor.load_from_checkpoint(trained[2]), trained[1]
    network = module.network
    network.head.weight.data *= 100
    before = predictions(module, data)
    module.begin_stage("target", "pstl")
    np.testing.assert_array_equal(predictions(module, data), before)
    assert 1 / 4 < (network.head.weight.norm(dim=0) / network.first.weight.norm(dim=1)).median() < 5


def test_subjects_that_only_the_source_had_are_not_tested_once_they_have_methylation(study, tmp_path):
    study.betas[:50].to_csv(tmp_path / "early.csv")
    source = HealthDataModule(**study.files("survey.csv"))
    target = HealthDataModule(**study.files() | {"features": str(tmp_path / "early.csv")})
    target.pair_with(source)
    module = adapted(source)
    module.adapt_to(target)
    later = HealthDataModule(**study.files())
    own_test, scoring = later.split.test, trainer()
    scoring.test(module, datamodule=later, verbose=False)
    assert len(scoring.test_dataloaders.dataset) == len(target.split.test) != len(own_test)
    assert later.split.test == own_test, "the module leaves the DataModule as it was"
    held_out = later.seen_by(module).places("held_out")
    assert {later.cohort.subjects[at] for at in held_out} == set(source.split.held_out)


def test_the_manuals_python_example_beats_the_median(tmp_path, monkeypatch):
    study = Study.simulate(tmp_path)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[3] / "docs" / "health.md").read_text(encoding="utf-8")
    names = {}
    exec(page.partition("```python")[2].partition("```")[0], names)
    median = OutcomeRegressor().run_baseline("median", HealthDataModule(**study.files()), tmp_path)
    assert names["scores"][0]["test_mae"] < 0.7 * median["test"]
