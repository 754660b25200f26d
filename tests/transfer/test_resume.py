import errno
import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import yaml
from filelock import FileLock

from benchmarks import kills
from pstl_lightning.callbacks import history
from tests.test_configs import write_cohort
from tests.transfer import plain


@pytest.fixture(autouse=True)
def _save_every_epoch(monkeypatch):
    monkeypatch.setattr(history, "SHORTEST_GAP", 0)
    monkeypatch.setattr(history, "SAVING_SHARE", float("inf"))


def interrupt(project, stop, command, *args):
    os.environ["STOP"] = stop
    with pytest.raises(SystemExit) as stopped:
        project.run(command, "out", *args)
    del os.environ["STOP"]
    assert stopped.value.code == 128 + getattr(signal, stop.split()[0])


@pytest.mark.parametrize(
    ("stop", "args"),
    [
        ("SIGINT source 2", ("--source.num_workers", 1)),
        ("SIGTERM source 3", ("--trainer.max_steps", 14)),
        ("SIGTERM search 3", ()),
        ("SIGINT search 2", ("--search", "Greedy")),
        ("SIGTERM lr0.02 3", ()),
    ],
)
def test_a_stopped_fit_goes_on_from_its_last_epoch_to_the_same_weights(project, fits, stop, args):
    project.write(model="Hooked")
    [whole] = project.run("fit", "whole", *args)
    interrupt(project, stop, "fit", *args)
    fits.clear()
    [resumed] = project.run("fit", "out", *args, "--resume", "true")

    _, folder, epoch = stop.split()
    assert fits[0] == (folder, int(epoch))
    for stage in whole["stages"].values():
        assert project.weights(f"out/{stage}") == project.weights(f"whole/{stage}")
        assert project.record(f"out/{stage}")["curves"] == project.record(f"whole/{stage}")["curves"]
    assert resumed["test_full"] == whole["test_full"]
    assert not list(Path("out").rglob("last.ckpt"))


def test_a_resumed_compare_repeats_no_finished_row(project, fits):
    args = ("--seeds", 2, "--methods", "[finetune,search]", "--strategies", "[Greedy]")
    interrupt(project, "SIGTERM search 1", "compare", *args)
    [finished] = project.results("out")["runs"]
    fits.clear()
    runs = project.run("compare", "out", *args, "--resume", "true")

    assert fits == [("search", 1), ("source", 0), ("target", 0), ("search", 0)]
    assert runs[0] == finished and len(runs) == 4


def test_killed_runs_end_with_the_uninterrupted_weights(project):
    project.write(model="Hooked")
    outcomes = list(kills.kill_and_resume(["fit", "--config", str(project.config)], project.folder, kills=3))

    assert [outcome.same for outcome in outcomes] == [True] * 3


def test_resume_names_what_changed_and_touches_nothing(project, refused):
    interrupt(project, "SIGTERM source 2", "fit")
    before = project.files("out")

    assert "data.init_args.shift was 1.5 and is 2.0" in refused(
        project.run, "fit", "out", "--resume", "true", "--data.shift", 2
    )
    assert "the command was fit" in refused(project.run, "compare", "out", "--resume", "true")
    assert "--resume true" in refused(project.run, "fit", "out")
    assert project.files("out") == before


def test_resume_notices_that_the_same_config_gives_other_data(project, refused, monkeypatch):
    interrupt(project, "SIGTERM source 2", "fit")
    before, set_up = project.files("out"), plain.Blobs.setup

    def with_one_label_changed(data, stage):
        set_up(data, stage)
        data.test.dataset.tensors[1][data.test.indices[-1]] += 1

    monkeypatch.setattr(plain.Blobs, "setup", with_one_label_changed)
    assert "the data changed" in refused(project.run, "fit", "out", "--resume", "true")
    assert project.files("out") == before


def test_resume_notices_a_changed_outcome(project, refused):
    write_cohort(Path("cohort"))
    files = {"features": "cohort/survey.csv", "outcomes": "cohort/outcomes.csv"}
    data = {"class_path": "HealthDataModule", "init_args": files}
    project.config.write_text(yaml.safe_dump({"model": "OutcomeRegressor", "data": data, "method": "ridge"}))
    project.run("fit", "out")
    table = pd.read_csv(files["outcomes"])
    table.assign(first=table["first"] + 1).to_csv(files["outcomes"], index=False)

    assert "the data changed" in refused(project.run, "fit", "out", "--resume", "true")


def test_resume_may_add_seeds_but_drop_none(project, fits, refused):
    args = ("compare", "out", "--methods", "[scratch]", "--resume", "true", "--seeds")
    [first] = project.run(*args, 1)
    runs = project.run(*args, 2)

    assert runs[0] == first and runs[1]["seed"] == 1 and len(fits) == 2
    assert "seeds was 2 and is 1" in refused(project.run, *args, 1)


def test_a_run_keeps_the_method_and_the_one_rate_that_were_its_defaults(project, fits):
    interrupt(project, "SIGTERM target 2", "fit")
    stored = yaml.safe_load(Path("out/config.yaml").read_text())
    del stored["rate_factors"], stored["monitor"], stored["monitor_mode"]
    Path("out/config.yaml").write_text(yaml.safe_dump(stored))
    project.write(method=None, rate_factors=None)
    fits.clear()
    [run] = project.run("fit", "out", "--resume", "true")

    assert run["method"] == "pstl" and fits == [("target", 2)]
    assert project.run("fit", "new")[0]["method"] == "search"


def test_a_class_is_the_same_under_any_of_its_paths(project, refused):
    args = ("fit", "out", "--method=scratch", "--resume=true")
    runs = project.run(*args)

    for path in ("Subspace", "pstl_lightning.search.subspace.strategy.Subspace"):
        assert project.run(*args, "--search", path) == runs
    assert "search.class_path was" in refused(project.run, *args, "--search", "Greedy")


def test_a_plateau_scheduler_resumes_to_the_same_weights(project):
    project.write(model="Plateau", method="scratch")
    project.run("fit", "whole")
    interrupt(project, "SIGTERM target 3", "fit")
    project.run("fit", "out", "--resume", "true")

    assert project.weights("out") == project.weights("whole")


def test_a_run_from_before_an_option_existed_resumes_with_its_default_alone(project, refused):
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "train_loss"}}
    project.write(trainer={"max_epochs": 1, "callbacks": [stop]})
    [before] = project.run("fit", "out", "--method", "scratch")
    stored = yaml.safe_load(Path("out/config.yaml").read_text())
    del stored["model"]["init_args"]["width"], stored["search_options"]["cache_mb"]
    del stored["trainer"]["callbacks"][0]["init_args"]["patience"]
    Path("out/config.yaml").write_text(yaml.safe_dump(stored))
    resume = ("fit", "out", "--method", "scratch", "--resume", "true")

    assert project.run(*resume) == [before]
    assert "model.init_args.width was 8 and is 9" in refused(project.run, *resume, "--model.width", 9)


def test_a_cut_off_checkpoint_is_named_and_its_remedy_works(project, refused):
    project.run("fit", "whole", "--method", "finetune")
    interrupt(project, "SIGTERM target 2", "fit", "--method", "finetune")
    resume = ("fit", "out", "--method", "finetune", "--resume", "true")

    for path in (Path("out/seed0/finetune/target/last.ckpt"), Path("out/seed0/source/model.ckpt")):
        path.write_bytes(path.read_bytes()[:1000])
        assert f"{path} is cut off" in refused(project.run, *resume)
        path.unlink()
    project.run(*resume)
    assert project.weights("out") == project.weights("whole")


def test_a_full_disk_harms_no_earlier_file(project, refused, monkeypatch):
    interrupt(project, "SIGTERM source 2", "fit", "--method", "zero_shot")
    last = Path("out/seed0/source/last.ckpt")
    before, write = last.read_bytes(), Path.write_bytes

    def write_half(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    resume = ("fit", "out", "--method", "zero_shot", "--resume", "true")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        message = refused(project.run, *resume)
    assert "last.ckpt: No space left" in message
    assert last.read_bytes() == before and not list(Path("out").rglob("*.partial"))
    assert project.run(*resume)


def test_two_runs_cannot_write_to_one_folder(project, refused):
    with FileLock("out/.lock"):
        assert "Another run is writing" in refused(project.run, "fit", "out", "--resume", "true")
        assert [path.name for path in Path("out").iterdir()] == [".lock"]


def test_default_folders_never_collide(project, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *args: "now")
    for _ in range(2):
        project.call("fit", "--method", "scratch")

    assert sorted(path.parent.name for path in Path("runs").glob("*/results.json")) == [
        "task-now",
        "task-now-2",
    ]


@pytest.mark.parametrize("resume", ["true", "false"])
def test_a_folder_of_other_files_is_left_alone(project, refused, resume):
    Path("out").mkdir()
    Path("out/config.yaml").write_text("mine")

    assert "holds files" in refused(project.run, "fit", "out", "--resume", resume)
    assert list(project.files("out").values()) == [b"mine"]
