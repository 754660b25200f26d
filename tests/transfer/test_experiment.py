import pytest
import torch
import yaml
from pytorch_lightning import seed_everything
from scipy import stats
from torch.nn import functional as F

from pstl_lightning import Greedy, cli, messages
from tests.transfer import plain


def row(runs, method, seed=0, strategy=None):
    [found] = [
        run for run in runs if (run["method"], run["seed"], run["strategy"]) == (method, seed, strategy)
    ]
    return found


def split(seed):
    seed_everything(seed, verbose=False)
    data = plain.Blobs(shift=1.5)
    data.setup("fit")
    return data


def network(path):
    net = plain.Net().eval()
    net.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return net


def test_a_plain_module_runs_and_is_scored_on_its_own_test_split(project):
    [run] = project.run("fit", "out", "--seed_everything", 4)

    points, labels = split(4).test[:]
    accuracy = (network("out/model.ckpt")(points).argmax(1) == labels).float().mean().item()
    assert {**project.results("out"), "runs": None} == {
        "format": 2,
        "metric": "acc",
        "mode": "max",
        "runs": None,
    }
    assert (run["method"], run["strategy"], run["seed"]) == ("pstl", "Subspace", 4)
    assert run["test"] == run["test_full"] == pytest.approx(accuracy)
    for stage in run["stages"].values():
        assert list((project.folder / "out" / stage).glob("metrics/*/metrics.csv"))


def test_compare_runs_every_method_under_each_strategy(compared):
    runs = compared.results("all")["runs"]

    plain_rows = ["scratch", "zero_shot", "finetune", "linear_probe", "lp_ft", "guess"]
    expected = {(method, None) for method in plain_rows}
    expected |= {(method, strategy) for method in ("search", "pstl") for strategy in ("Subspace", "Greedy")}
    assert sorted(run["seed"] for run in runs) == [0] * 10 + [1] * 10
    assert {(run["method"], run["strategy"]) for run in runs} == expected


def test_compare_trains_each_source_and_search_once_and_counts_the_search_in_pstl(compared):
    names = [name for name, _ in compared.fits]
    assert (names.count("source"), names.count("search")) == (2, 4)

    runs = compared.results("all")["runs"]
    search, pstl = (row(runs, method, strategy="Greedy") for method in ("search", "pstl"))
    target = compared.record("all/" + pstl["stages"]["target"])
    assert pstl["seconds"] == pytest.approx(search["seconds"] + target["seconds"])
    assert row(runs, "zero_shot")["seconds"] == 0


@pytest.mark.parametrize(("method", "strategy"), [("scratch", None), ("lp_ft", None), ("pstl", "Greedy")])
def test_fit_gives_the_weights_of_the_same_row_in_compare(compared, project, method, strategy):
    project.write(model="Hooked")
    [alone] = project.run("fit", "out", "--method", method, "--search", "Greedy", "--seed_everything", 1)

    among = row(compared.results("all")["runs"], method, 1, strategy)
    assert alone["test_full"] == among["test_full"]
    assert project.weights("out") == compared.weights("all/" + among["stages"]["target"])


def test_the_learning_rate_and_epoch_that_validate_best_are_kept(compared):
    run = row(compared.results("all")["runs"], "scratch")
    curves = compared.record("all/" + run["stages"]["target"])["curves"]
    losses = {name: [point["val_loss"] for point in points] for name, points in curves.items()}

    points, labels = split(0).val[:]
    kept = F.cross_entropy(network(compared.folder / "all" / run["checkpoint"])(points), labels).item()
    assert losses.keys() == {"target_lr1e-06", "target_lr0.02"}
    assert run["learning_rate"] == 0.02
    assert kept == pytest.approx(min(map(min, losses.values())), rel=1e-5)


def test_pstl_keeps_the_searched_weights_when_training_harms_them(project):
    project.write(model="Hooked")
    [run] = project.run("fit", "out", "--model.learning_rates", "[1000]")

    assert project.weights("out") == project.weights("out/" + run["stages"]["search"])
    assert any("starting weights" in note for note in run["notes"])


@pytest.mark.parametrize(("start", "replaced"), [("good", False), ("poor", True)])
def test_pstl_replaces_the_searched_weights_only_on_a_gain_beyond_noise(
    project, start, replaced, on_cpu, monkeypatch
):
    """Greedy stands in for a guarded strategy, since it leaves training something to gain."""
    monkeypatch.setattr(Greedy, "yields_to_training", False)
    args = ("--trainer.max_epochs", 15, "--stages.source.max_epochs", 1, "--search", "Greedy")
    slight = ("--model.learning_rates", "[0.02]" if replaced else "[0.0003]")
    project.write(model="Hooked", stages={"search": {"max_epochs": 1 if replaced else 60}})
    [run] = project.run("fit", "out", *args, *slight)

    points, labels = split(0).val[:]
    searched, kept = (
        F.cross_entropy(network(f"out/{path}/model.ckpt")(points), labels, reduction="none").detach()
        for path in (run["stages"]["search"], "")
    )
    [curve] = project.record(f"out/{run['stages']['target']}")["curves"].values()
    assert min(point["val_loss"] for point in curve) < searched.mean()
    assert stats.ttest_rel(kept, searched).pvalue < 0.05 if replaced else kept.equal(searched)
    assert run["validation"] == pytest.approx(float(kept.mean()), rel=1e-5)


def test_weights_that_are_not_finite_are_refused(project, refused):
    weights = plain.Net().state_dict()
    weights["layers.0.bias"][0] = torch.nan
    torch.save(weights, "nan.pt")

    assert "nan.pt: The weights hold NaN" in refused(project.run, "fit", "out", "--source_weights", "nan.pt")
    for command in ("test", "predict", "export"):
        assert "layers.0.bias" in refused(project.call, command, "--ckpt_path", "nan.pt")


def test_a_rate_that_diverges_loses_and_alone_is_an_error(project, refused):
    project.write(model="Hooked", method="finetune")
    [run] = project.run("fit", "out", "--model.learning_rates", "[1e30, 0.02]")
    message = refused(project.run, "fit", "lost", "--model.learning_rates", "[1e30]")

    assert run["learning_rate"] == 0.02 and "diverged" in message
    assert not [*project.folder.glob("lost/**/finetune/**/*.ckpt"), *project.folder.glob("lost/results.json")]


def test_long_loops_log_the_time_left_and_the_search_says_its_plan_once(project, capsys, monkeypatch):
    monkeypatch.setattr(messages, "_FIRST_LINE_AFTER", 0)
    project.run("fit", "out")
    project.call("predict", "--ckpt_path", "out/model.ckpt")

    printed = capsys.readouterr().err
    assert printed.count("Subspace moves") == 1
    for line in ("The source stage, unless it stops early: 2 of 15", "Testing: 2 of 3", "Predicting: 2 of 3"):
        assert f"{line}, about" in printed


def test_training_stops_when_patience_runs_out(project):
    args = ("--method", "scratch", "--model.learning_rate", 0, "--trainer.max_epochs", 50, "--patience", 2)
    project.run("fit", "out", *args)

    assert len(project.record("out/seed0/scratch/target")["curves"]["target"]) == 3


def test_the_strategy_sets_the_generations_and_a_stage_overrides_the_trainer(project):
    project.write(stages={"source": {"max_epochs": 3}})
    search = ("--search", "Greedy", "--search.generations", 7)
    [run] = project.run("fit", "out", *search, "--trainer.max_epochs", 2)

    curves = {stage: project.record(f"out/{path}")["curves"][stage] for stage, path in run["stages"].items()}
    assert {stage: len(points) for stage, points in curves.items()} == {"source": 3, "search": 7, "target": 2}
    assert all({"fitness", "mutation"} <= point.keys() for point in curves["search"])


def test_the_saved_config_repeats_the_run(project):
    project.run("fit", "out", "--method", "finetune", "--seed_everything", 3)
    cli.main(["fit", "--config", "out/config.yaml", "--output", "again"])

    assert yaml.safe_load((project.folder / "out/config.yaml").read_text())["format"] == 2
    assert project.weights("again") == project.weights("out")


def test_bf16_runs_every_stage(project):
    project.run("fit", "full")
    [run] = project.run("fit", "half", "--trainer.precision", "bf16-mixed")

    assert list(run["stages"]) == ["source", "search", "target"] and run["test_full"] > 0.4
    assert project.weights("half") != project.weights("full")


def test_a_users_own_checkpoint_and_stopping_callbacks_work(project):
    callbacks = [
        {"class_path": "ModelCheckpoint", "init_args": {"filename": "mine"}},
        {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "patience": 1, "min_delta": 9}},
    ]
    project.write(trainer={"max_epochs": 9, "callbacks": callbacks})
    project.run("fit", "out", "--method", "finetune")

    assert len(list((project.folder / "out").rglob("mine.ckpt"))) == 2
    assert len(project.record("out/seed0/finetune/target")["curves"]["target"]) == 2


@pytest.mark.parametrize(
    ("changes", "args", "strategies"),
    [
        ({}, ["compare", "--methods=[search]"], ["Subspace", "Greedy"]),
        ({}, ["compare", "--methods=[search]", "--strategies=[Readout]"], ["Readout"]),
        ({"search": "Readout"}, ["compare", "--methods=[search]"], ["Readout", "Subspace", "Greedy"]),
        ({}, ["fit", "--method=search", "--search", "Readout"], ["Readout"]),
    ],
)
def test_the_readout_runs_only_where_it_is_named(project, changes, args, strategies):
    project.write(seeds=1, trainer={"max_epochs": 1}, stages={"search": {"max_epochs": 1}}, **changes)
    runs = project.run(args[0], "out", *args[1:])

    assert [run["strategy"] for run in runs] == strategies
