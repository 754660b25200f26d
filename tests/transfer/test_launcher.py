import os

import pytest


def ddp(ranks):
    return "--trainer.devices", ranks, "--trainer.strategy", "ddp", "--trainer.accelerator", "cpu"


def test_three_ranks_search_and_score_as_one_does(compared, project, on_cpu):
    """Neither the 23 validation samples nor the 40 test samples divide by three."""
    source = compared.folder / "all/seed0/source/model.ckpt"
    args = ("--method", "search", "--search", "Greedy", "--source_weights", source)
    [one] = project.run("fit", "one", *args)
    [three] = project.run("fit", "three", *args, *ddp(3))

    assert project.weights("three") == project.weights("one")
    assert three["test_full"] == pytest.approx(one["test_full"], abs=1e-6)
    assert three["validation"] == pytest.approx(one["validation"], abs=1e-6)


def test_two_ranks_stop_and_resume_a_compare_in_one_folder(project, capfd):
    project.write(model="Hooked")
    args = ("--seeds", 1, "--methods", "[lp_ft,pstl,guess]", "--strategies", "[Subspace]", *ddp(2))
    args += ("--config", "configs/wandb.yaml")
    os.environ["STOP"] = "SIGTERM search 3"
    with pytest.raises(SystemExit) as stopped:
        project.call("compare", *args)
    del os.environ["STOP"]
    [folder] = (project.folder / "runs").iterdir()

    runs = project.run("compare", folder, *args, "--resume", "true")

    printed = capfd.readouterr()
    assert stopped.value.code == 143 and "Traceback" not in printed.err
    assert [run["method"] for run in runs] == ["lp_ft", "pstl", "guess"]
    assert printed.out.count("Report:") == 1
    assert len({path.name for path in folder.rglob("*.wandb")}) == 3
