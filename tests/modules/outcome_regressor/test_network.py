"""What leaves the machine names no subject, and weights are still never scored on their own subjects."""

import io
import json
import re
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from pstl_lightning import cli
from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.datamodules.health.subject_ids import digest
from pstl_lightning.datamodules.tables.names import loose
from pstl_lightning.errors import InputError
from pstl_lightning.modules.outcome_regressor.module import OutcomeRegressor
from tests.health_samples import Study

WORDS = "my neighbour Jo"


def private_study(folder, **options):
    study = Study.simulate(folder, **options)
    study.survey["comment"] = [WORDS if at % 8 == 0 else f"remark {at}" for at in range(len(study.survey))]
    study.survey["carer"] = [WORDS, "nobody"] * (len(study.survey) // 2)
    return study.save()


@pytest.fixture
def study(tmp_path):
    return private_study(tmp_path)


def adapted(data):
    module = OutcomeRegressor(hidden_size=4)
    module.adapt_to(data)
    return module


def exported(data):
    module = OutcomeRegressor()
    module.import_weights(*adapted(data).export_weights())
    return module


def fit(study, *args, features="survey.csv"):
    settings = {
        "model": {"class_path": "OutcomeRegressor", "init_args": {"hidden_size": 8, "learning_rate": 0.03}},
        "data": {"class_path": "HealthDataModule", "init_args": study.files(features)},
        "trainer": {"max_epochs": 2},
    }
    (study.folder / "task.yaml").write_text(yaml.safe_dump(settings))
    run = study.folder / "run"
    cli.main(["fit", f"--config={study.folder}/task.yaml", "--method=scratch", f"--output={run}", *args])
    return run


def use(command, run, weights, *args):
    cli.main([command, f"--config={run}/config.yaml", f"--ckpt_path={weights}", *args])


def traces(study, content, hashed=True):
    ids = [spelling for name in study.outcomes.index for spelling in (name, loose(name))]
    secrets = [*ids, WORDS, WORDS.lower(), "remark 1", *(map(digest, ids) if hashed else ())]
    return [secret for secret in secrets if secret.encode() in content]


@pytest.mark.parametrize("features", ["survey.csv", "methylation.csv"])
def test_an_export_is_the_same_whatever_the_subjects_are_called(study, features):
    tensors, metadata = adapted(HealthDataModule(**study.files(features))).export_weights()
    for table in (study.betas, study.survey, study.outcomes):
        table.index = "other-" + table.index
    renamed = adapted(HealthDataModule(**study.save().files(features))).export_weights()
    torch.testing.assert_close(renamed[0], tensors, rtol=0, atol=0)
    assert renamed[1] == metadata


def test_checkpoints_exports_and_wandb_hold_no_ids_or_words(study, monkeypatch, capsys, caplog):
    for name, value in {
        "MODE": "offline",
        "DATA_DIR": study.folder / "staged",
        "CACHE_DIR": study.folder,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    run = fit(study, "--trainer.logger=WandbLogger", "--trainer.logger.log_model=all")
    printed = capsys.readouterr()
    assert not traces(study, (printed.out + printed.err + caplog.text).encode())
    assert not any(traces(study, path.read_bytes(), hashed=False) for path in run.rglob("*.ckpt"))
    assert traces(study, (run / "model.ckpt").read_bytes())

    staged = [path for path in (study.folder / "staged").rglob("*") if path.is_file()]
    sent = [run / "model.safetensors", *staged, *run.glob("wandb/offline-run*/**/*.*")]
    assert len(staged) == 2 and any(path.suffix == ".wandb" for path in sent)
    assert not any(traces(study, path.read_bytes()) for path in sent if path.is_file())

    (study.folder / "sent.ckpt").write_bytes(staged[0].read_bytes())
    [result] = json.loads((run / "results.json").read_text())["runs"]
    for weights in (study.folder / "sent.ckpt", run / "model.safetensors"):
        use("test", run, weights)
        assert json.loads(capsys.readouterr().out)["test_full"] == result["test_full"]


def test_a_released_checkpoint_is_anonymised_too(tmp_path):
    with tarfile.open(Path(__file__).parents[2] / "released/0.1.0/health.tar.xz") as archive:
        [name] = [name for name in archive.getnames() if name.endswith("finished/seed0/source/model.ckpt")]
        content = archive.extractfile(name).read()
    written = io.BytesIO()
    torch.save(OutcomeRegressor().anonymise(torch.load(io.BytesIO(content), weights_only=True)), written)
    assert re.search(rb"90-S\d{3}", content) and b"plain" in content
    assert not traces(Study.simulate(tmp_path), written.getvalue()) and b"plain" not in written.getvalue()


def test_an_export_is_refused_on_another_split_of_its_cohort(study):
    def data(**options):
        return HealthDataModule(**study.files(), **{"split_seed": 7} | options)

    source, target = HealthDataModule(**study.files("survey.csv")), data()
    target.pair_with(source)
    exported(source).adapt_to(data())
    with pytest.raises(InputError, match=r"trained on \d+ of the held-out.*split_seed: 7"):
        exported(source).adapt_to(data(split_seed=1))
    with pytest.raises(InputError, match="may have been trained"):
        exported(source).adapt_to(data(train_size=50))
    study.betas = study.betas[3:]
    study.save()
    with pytest.raises(InputError, match=r"may have been trained.*new_cohort"):
        exported(source).adapt_to(data())
    exported(source).adapt_to(data(new_cohort=True))


def test_an_export_is_scored_unchanged_on_all_of_another_cohort(study, tmp_path):
    module = exported(HealthDataModule(**study.files()))
    before = module.preparation
    other = HealthDataModule(**Study.simulate(tmp_path / "other", subjects=8, seed=1).files())
    module.attach_to(other)
    assert module.preparation is before
    assert len(other.seen_by(module).places("held_out")) == 8


def test_a_new_copy_of_a_training_subject_is_not_scored(study):
    data = HealthDataModule(**study.files())
    module, twin = adapted(data), data.split.fit[0]
    study.betas.loc["again1"], study.outcomes.loc["again1"] = study.betas.loc[twin], study.outcomes.loc[twin]
    later = HealthDataModule(**study.save().files()).seen_by(module)
    assert len(later.cohort.subjects) == 101
    assert [later.cohort.subjects[at] for at in later.places("held_out")] == data.split.held_out


def test_predict_flags_what_it_does_not_know_in_the_subjects_row(study):
    run, new = fit(study), study.survey[1:6].astype(object)
    new.iloc[1], new.iloc[2, 1], new.iloc[3, 0], new.iloc[4, 1] = None, "Vegan", 1.7, None
    new.to_csv(study.folder / "new.csv")
    use(
        "predict", run, run / "model.ckpt", f"--data.features={study.folder}/new.csv", f"--output={run}/p.csv"
    )
    found = pd.read_csv(run / "p.csv")
    assert list(found) == ["sample_id", "height", "weight", "warning"]
    assert found.height.isna().tolist() == [False, True, False, False, False]
    assert found.warning.fillna("").tolist() == [
        "",
        "not predicted; no answers",
        "unknown answer: diet",
        "out of range: parent_height",
        "no answer: diet",
    ]
