import os
import signal
import subprocess
import sys
import time

import pytest

from pstl_lightning import compare
from pstl_lightning.transfer import experiment, jobs
from tests.transfer import plain

FEW = ("--seeds", 2, "--methods", "[finetune,search,pstl]", "--strategies", "[Subspace]")

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or jobs.torch.cuda.is_available(), reason="jobs need Linux and no GPU"
)


def untimed(runs):
    return [{key: value for key, value in run.items() if "seconds" not in key} for run in runs]


def test_jobs_find_what_one_process_finds_and_train_each_stage_once(compared, project, monkeypatch, capfd):
    """Three jobs on two seeds must share a seed, and so its source."""
    run = plain.Fits.on_train_start

    def noted(self, trainer, module):
        with (project.folder / "fits.txt").open("a") as file:
            print(os.getpid(), trainer.default_root_dir, file=file)
        run(self, trainer, module)

    monkeypatch.setattr(plain.Fits, "on_train_start", noted)
    project.write(model="Hooked")

    runs = project.run("compare", "all", "--seeds", 2, "--model.picture", "true", "--jobs", 3)

    assert untimed(runs) == untimed(compared.results("all")["runs"])
    processes, folders = zip(
        *map(str.split, (project.folder / "fits.txt").read_text().splitlines()), strict=True
    )
    assert len(set(processes)) > 1 and str(os.getpid()) not in processes
    assert len(set(folders)) == len(folders) == len(compared.fits)
    printed = capfd.readouterr()
    assert printed.out.count("\nseed ") == len(runs)
    assert printed.err.count("note: Subspace moves") == 1


@pytest.mark.parametrize(
    ("stop", "code", "said"), [("SIGTERM", 143, "--resume"), ("SIGKILL", 2, "Lower jobs")]
)
def test_a_stopped_job_stops_the_run_which_resumes_with_any_number_of_jobs(project, capfd, stop, code, said):
    os.environ["STOP"] = f"{stop} search 3"
    with pytest.raises(SystemExit) as stopped:
        project.run("compare", "out", *FEW, "--jobs", 2)
    del os.environ["STOP"]
    message = capfd.readouterr().err

    assert stopped.value.code == code and said in message and "Traceback" not in message
    resumed = project.run("compare", "out", *FEW, "--resume", "true")
    assert untimed(resumed) == untimed(project.run("compare", "whole", *FEW))


def test_bad_input_that_a_job_meets_has_its_short_message(project, refused):
    message = refused(project.run, "compare", "out", *FEW, "--jobs", 2, "--source.shift", ".nan")

    assert "diverged" in message


def test_no_job_outlives_a_killed_run(project):
    args = ["compare", f"--config={project.config}", "--output=out", "--seeds=2", "--jobs=2"]
    args += ["--trainer.max_epochs=100000", "--patience=100000"]
    path = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "pstl_lightning", *args]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=subprocess.PIPE) as run:
        while run.poll() is None and not (project.folder / "out/seed1/data.json").exists():
            time.sleep(0.05)
        run.kill()
        # The jobs share the pipe, so it ends only when all of them have.
        printed, _ = run.communicate(timeout=30)

    assert run.returncode == -signal.SIGKILL and b"Run folder" in printed


def test_a_call_takes_jobs_and_a_function_that_cannot_be_pickled(project):
    options = {"methods": ["search"], "seeds": 2, "stages": {"search": {"max_epochs": 3}}}

    found = [compare(lambda: plain.Net(), plain.Blobs(), jobs=count, **options)["runs"] for count in (1, 2)]

    assert untimed(found[0]) == untimed(found[1])


def test_where_a_fork_is_unsafe_the_methods_run_in_turn(project, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "sys", type("Mac", (), {"platform": "darwin"}))
    monkeypatch.delattr(experiment, "in_processes")

    runs = project.run("compare", "out", "--seeds", 2, "--methods", "[zero_shot]", "--jobs", 2)

    assert len(runs) == 2 and "run in turn" in capsys.readouterr().err
