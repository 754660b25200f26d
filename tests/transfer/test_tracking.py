import json
import os
import struct

import pytest
import yaml
from pytorch_lightning.loggers import WandbLogger
from wandb.proto.wandb_internal_pb2 import Record

from pstl_lightning import compare
from pstl_lightning.transfer.config.files import shipped_configs
from tests.transfer import plain

WANDB = ("--config", "configs/wandb.yaml")
BLOCK, HEADER = 32768, 7


def records(path):
    """Read the client's log: LevelDB's block format after a header of its own."""
    data, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Logged:
    """All that the offline client wrote for one run id."""

    def __init__(self, paths):
        every = [record for path in paths for record in records(path)]
        self.run = next(record.run for record in every if record.HasField("run"))
        self.config = values(self.run.config.update)
        self.history = [values(record.history.item) for record in every if record.HasField("history")]
        self.axes = {r.metric.name: r.metric.step_metric for r in every if r.HasField("metric")}
        self.artifacts = [record.artifact for record in every if record.HasField("artifact")]

    def series(self, name):
        return [entry[name] for entry in self.history if name in entry]


def logged_runs(folder):
    import wandb

    wandb.teardown()  # Older clients may still be writing a finished run.
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    runs = [Logged([path for path in paths if path.name == name]) for name in {path.name for path in paths}]
    return {run.run.display_name: run for run in runs}


@pytest.fixture(autouse=True)
def _own_wandb_folders(tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        os.environ[f"WANDB_{name}_DIR"] = str(tmp_path / name.lower())


@pytest.mark.parametrize("jobs", [1, 2])
def test_compare_logs_a_run_per_method_and_seed(project, jobs):
    project.write(model="Hooked")
    args = (
        "--seeds",
        2,
        "--methods",
        "[zero_shot,pstl]",
        "--strategies",
        "[Greedy]",
        "--model.picture",
        "true",
    )
    results = project.run("compare", "out", *WANDB, *args, "--trainer.logger.log_model=true", "--jobs", jobs)

    runs = logged_runs(project.folder / "out")
    assert runs.keys() == {f"{name}-seed{seed}" for name in ("zero_shot", "pstl-Greedy") for seed in (0, 1)}
    assert len({run.run.run_group for run in runs.values()}) == 1
    run, result = runs["pstl-Greedy-seed1"], results[-1]
    assert (run.config["method"], run.config["seed"]) == ("pstl", 1)
    assert run.config["data"]["init_args"]["shift"] == 1.5
    search = project.record("out/" + result["stages"]["search"])["curves"]["search"]
    assert run.series("search/mutation") == [point["mutation"] for point in search]
    assert run.series("search/fitness") == [point["fitness"] for point in search]
    assert run.series("source/epoch") == run.series("target_lr0_02/epoch") == [1, 2, 3, 4, 5]
    assert (run.axes["search/fitness"], run.axes["source/val_loss"]) == ("search/generation", "source/epoch")
    assert run.series("test_full") == [result["test_full"]]
    assert any(name.startswith("pictures/canvas") for name in run.history[-1])
    assert [artifact.type for artifact in run.artifacts] == ["model"]


def test_a_resumed_fit_continues_its_run(project):
    os.environ["STOP"] = "SIGTERM target 2"
    args = (
        "fit",
        "out",
        *WANDB,
        "--method",
        "finetune",
        "--trainer.logger.offline",
        "true",
        "--resume",
        "true",
    )
    with pytest.raises(SystemExit):
        project.run(*args)
    del os.environ["STOP"]
    project.run(*args)

    [run] = logged_runs(project.folder / "out").values()
    assert run.series("source/epoch") == [1, 2, 3, 4, 5]
    assert set(run.series("target/epoch")) == {1, 2, 3, 4, 5}
    assert not run.artifacts


def test_a_module_uses_the_logger_in_every_stage_with_its_prefix_and_checkpoint_name(project):
    project.write(model="Illustrated")
    options = {"prefix": "mine", "checkpoint_name": "adapted", "log_model": "true"}
    args = [f"--trainer.logger.{name}={value}" for name, value in options.items()]
    project.run("fit", "out", *WANDB, *args, "--trainer.log_every_n_steps=1")

    [run] = logged_runs(project.folder / "out").values()
    names = {name for entry in run.history for name in entry}
    for stage in ("source", "search", "target_start", "target", "test"):
        assert any(name.startswith(f"mine-{stage}/step-samples") for name in names), stage
    assert any(name.startswith("gradients/layers") for name in names)
    assert run.series("mine-target/step-batch") == [0, 1, 2] * 5
    assert run.series("mine-target/epoch") == [1, 2, 3, 4, 5]
    assert [artifact.name for artifact in run.artifacts] == ["adapted"]
    assert list((project.folder / "out/seed0/source").glob("metrics/*/metrics.csv"))


def test_a_callers_open_run_is_left_alone(project):
    import wandb

    mine = wandb.init(project="p", dir=project.folder, id="mine", settings={"quiet": True})
    project.run("compare", "out", *WANDB, "--seeds", 1, "--methods", "[scratch,zero_shot]")

    assert wandb.run is mine
    mine.log({"own": 1})
    mine.finish()
    [callers] = logged_runs(project.folder).values()
    assert callers.series("own") == [1] and len(callers.history) == 1
    assert logged_runs(project.folder / "out").keys() == {"scratch-seed0", "zero_shot-seed0"}


def test_the_sweeps_goal_picks_the_run_that_validates_best(project, capsys):
    import wandb

    from pstl_lightning import cli

    sweep = yaml.safe_load((shipped_configs() / "sweep.yaml").read_text())
    command = sweep["command"][sweep["command"].index("fit") : -1]
    command += [f"--{name}={spec['values'][0]}" for name, spec in sweep["parameters"].items()]
    command += ["--trainer.max_epochs=1", "--stages.source.max_epochs=1", "--source.train_size=40"]
    swept, accuracy = {}, {}
    for name, options in (("poor", ["--method=scratch"]), ("good", [])):
        wandb.teardown()  # An agent starts a process for each run, and W&B reads these once.
        os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID=name)
        cli.main([*command, *options, f"--output={name}", "--stages.search.max_epochs=2"])
        [run] = logged_runs(project.folder / name).values()
        [swept[run.run.run_id]] = run.series(sweep["metric"]["name"])
        capsys.readouterr()
        cli.main(["validate", f"--config={name}/config.yaml", f"--ckpt_path={name}/model.ckpt"])
        accuracy[name] = json.loads(capsys.readouterr().out)["val_accuracy"]

    pick = {"maximize": max, "minimize": min}[sweep["metric"]["goal"]]
    assert accuracy["good"] > accuracy["poor"] and pick(swept, key=swept.get) == "good"


@pytest.mark.parametrize("jobs", [1, 2])
def test_under_a_sweep_each_method_and_seed_keeps_its_run_and_the_sweep_gets_their_means(project, jobs):
    os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="trial")
    args = ("--seeds=2", "--methods=[scratch,zero_shot]", "--trainer.max_epochs=1", f"--jobs={jobs}")
    results = project.run("compare", "out", *WANDB, *args)

    runs = logged_runs(project.folder / "out")
    trial = runs.pop("compare")
    assert (trial.run.run_id, trial.run.sweep_id) == ("trial", "sweep")
    assert {name: run.series("test_full") for name, run in runs.items()} == {
        f"{result['method']}-seed{result['seed']}": [result["test_full"]] for result in results
    }
    assert not any(run.run.sweep_id for run in runs.values())
    scratch = [result["validation"] for result in results if result["method"] == "scratch"]
    assert trial.series("scratch/validation") == [pytest.approx(sum(scratch) / 2)]
    assert trial.series("scratch/objective") == [pytest.approx(-sum(scratch) / 2)]  # It validates by a loss.


def test_a_call_from_a_sweeps_function_reports_to_the_run_that_the_function_opened(project):
    import wandb

    os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID="trial")
    with wandb.init(dir=project.folder, settings={"quiet": True}) as own:
        trainer = {"logger": WandbLogger(), "max_epochs": 1}
        results = compare(
            plain.Net, plain.Blobs(), methods=["zero_shot"], seeds=2, trainer=trainer, output="out"
        )
        assert wandb.run is own

    [trial] = logged_runs(project.folder).values()
    assert logged_runs(project.folder / "out").keys() == {"zero_shot-seed0", "zero_shot-seed1"}
    assert trial.series("test_full") == [pytest.approx(sum(run["test_full"] for run in results["runs"]) / 2)]
