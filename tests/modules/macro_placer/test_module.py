import csv
import json
import subprocess
import sys
from statistics import fmean

import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import Checkpoint

from pstl_lightning import Greedy, ParameterSearch, Subspace, cli
from pstl_lightning.datamodules.netlist import NetlistDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.modules.macro_placer import episode_budget
from pstl_lightning.modules.macro_placer.module import MacroPlacer
from pstl_lightning.placement import placer, score_files
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.placers.annealing import polish
from tests.chip_samples import sample, write_bookshelf

SMALL = {"episodes": 90, "source_episodes": 12, "start_ups": 2, "polish": 20}


def trainer(epochs, *callbacks):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = any(isinstance(callback, Checkpoint) for callback in callbacks)
    return Trainer(max_epochs=epochs, callbacks=list(callbacks), accelerator="cpu", **quiet)


def write_config(folder, designs=("target",), **model):
    for seed, name in enumerate(("source", "target")):
        sample(seed).write(folder / name)

    def data(names):
        arguments = {"designs": [str(folder / name) for name in names], "batch_size": 4, "test_episodes": 2}
        return {"class_path": "NetlistDataModule", "init_args": arguments}

    settings = {
        "model": {"class_path": "MacroPlacer", "init_args": SMALL | model},
        "source": data(["source"]),
        "data": data(designs),
        "stages": {"search": {"max_epochs": 2}},
        "trainer": {"accelerator": "cpu"},
    }
    (folder / "chips.yaml").write_text(yaml.safe_dump(settings))
    return ["--config", str(folder / "chips.yaml")]


def run(command, config, output, *more):
    cli.main([command, *config, "--output", str(output), *more])
    return json.loads((output / "results.json").read_text())["runs"]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chips")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        return folder, run("compare", write_config(folder), folder / "all", "--seeds", "1")


@pytest.mark.parametrize(("policy", "rate", "epochs"), [("maps", None, 20), ("thesis", 0.01, 24)])
def test_ppo_improves_the_policy_in_a_plain_fit(tmp_path, policy, rate, epochs):
    seed_everything(0, verbose=False)
    module = MacroPlacer(policy, start_ups=1, learning_rate=rate)
    data = NetlistDataModule(str(sample(hard=3).write(tmp_path)), val_episodes=1, test_episodes=24)

    def held_out():
        return trainer(1).test(module, datamodule=data, verbose=False)[0]["test_proxy"]

    before = held_out()
    trainer(epochs).fit(module, datamodule=data)
    assert held_out() < before - 0.03


def test_compare_gives_every_row_the_same_episodes(compared):
    rows = {(row["method"], row["strategy"]): row["episodes"] for row in compared[1]}
    plain = [(method, None) for method in ("scratch", "zero_shot", "finetune", "restarts")]
    searches = [(method, strategy) for method in ("search", "pstl") for strategy in ("Greedy", "Subspace")]
    assert rows == dict.fromkeys(plain + searches, SMALL["episodes"])


def test_the_reported_cost_is_that_of_the_written_file(compared):
    folder, rows = compared
    for row in rows:
        place = folder / "all" / row["folder"]
        found = score_files(folder / "target/netlist.pb.txt", place / "target.plc")
        assert found["legal"] and found["proxy"] == row["test"] == row["test_full"] < row["before_polish"]
        assert (place / "target.png").read_bytes().startswith(b"\x89PNG")
        *_, last = csv.DictReader((place / "target_episodes.csv").read_text().splitlines())
        assert (int(last["episodes"]), float(last["best"])) == (row["episodes"], row["before_polish"])


def test_predict_gives_the_placement_of_the_run_without_polishing_again(compared, tmp_path, monkeypatch):
    folder, rows = compared
    monkeypatch.delattr(episode_budget, "polish")
    checkpoint = folder / "all" / rows[0]["checkpoint"]
    cli.main(
        [
            "predict",
            "--config",
            str(folder / "chips.yaml"),
            "--ckpt_path",
            str(checkpoint),
            "--output",
            str(tmp_path),
        ]
    )
    predicted = [
        [row["x"], row["y"]]
        for row in csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines())
    ]
    lines = (folder / "all" / rows[0]["folder"] / "target.plc").read_text().splitlines()
    assert predicted == [line.split()[1:3] for line in lines if line[0] != "#"]


def test_two_ranks_write_the_placement_that_one_does(compared, tmp_path):
    folder, rows = compared
    options = ["--config", folder / "chips.yaml", "--search", "Greedy", "--output", tmp_path / "run"]
    ranks = ["--method", "pstl", "--trainer.devices", "2", "--trainer.strategy", "ddp"]
    subprocess.run([sys.executable, "-m", "pstl_lightning", "fit", *options, *ranks], check=True, timeout=600)
    (row,) = json.loads((tmp_path / "run/results.json").read_text())["runs"]
    alone = next(each for each in rows if (each["method"], each["strategy"]) == ("pstl", "Greedy"))
    assert row["designs"] == alone["designs"]


def test_two_threads_write_the_placement_that_one_does(compared, tmp_path):
    folder, rows = compared
    torch.set_num_threads(2)
    try:
        (row,) = run("fit", ["--config", str(folder / "chips.yaml")], tmp_path, "--method", "zero_shot")
    finally:
        torch.set_num_threads(1)
    assert row["designs"] == next(each for each in rows if each["method"] == "zero_shot")["designs"]


@pytest.mark.parametrize("strategy", [None, Greedy, Subspace])
def test_a_resumed_fit_ends_with_the_same_weights_and_log(tmp_path, strategy):
    class Save(Checkpoint):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.save_checkpoint(tmp_path / "half.ckpt")

    def fit(start, *callbacks):
        seed_everything(0, verbose=False)
        module, data = (
            MacroPlacer(start_ups=2),
            NetlistDataModule(str(sample().write(tmp_path)), batch_size=4),
        )
        search = [ParameterSearch(strategy())] if strategy else []
        trainer(4, *search, *callbacks).fit(module, datamodule=data, ckpt_path=start, weights_only=True)
        return module.state_dict(), module.budgets[0].log

    (weights, log), (again, resumed) = fit(None, Save()), fit(tmp_path / "half.ckpt")
    torch.testing.assert_close(again, weights, rtol=0, atol=0)
    assert len(log.played) > 12, "the episodes after the two start-ups are counted"
    assert resumed.curve == log.curve and (resumed.best == log.best).all()


def test_a_search_counts_the_same_episodes_when_it_resumes_on_a_processor_that_rounds_otherwise(
    tmp_path, monkeypatch
):
    def count(generations, start=None):
        seed_everything(0, verbose=False)
        module = MacroPlacer(start_ups=2)
        fit = trainer(generations, ParameterSearch())
        fit.limit_val_batches = 0
        fit.fit(module, NetlistDataModule(str(sample().write(tmp_path))), ckpt_path=start, weights_only=True)
        fit.save_checkpoint(tmp_path / f"{generations}.ckpt")
        return module.budgets[0].spent()

    def rounded_up(design, position):
        return np.nextafter(position, np.inf)

    first, whole = count(1), count(2)
    monkeypatch.setattr(placer, "off_blockages", rounded_up)

    assert count(2, tmp_path / "1.ckpt") == whole
    assert first - 2 == whole - first, "after the two start-ups, each generation plays as many"


@pytest.mark.parametrize("policy", ["maps", "thesis"])
def test_fitness_depends_on_the_weights_and_the_batch_alone(tmp_path, policy):
    module, data = MacroPlacer(policy, start_ups=1), NetlistDataModule(str(sample().write(tmp_path)))
    data.setup("fit")
    module.adapt_to(data)
    (batch,) = data.train_dataloader()
    first = module.search_fitness(batch)
    assert (
        module.search_fitness(batch)
        == first
        != module.search_fitness(batch | {"trials": batch["trials"] + 1})
    )
    torch.nn.init.normal_(module.policy.head.weight, std=30)
    assert module.search_fitness(batch) != first


@pytest.mark.parametrize("strategy", ["Greedy", "Subspace"])
def test_the_thesis_policy_is_searched_on_several_designs_with_odd_names(tmp_path, strategy):
    write_bookshelf(tmp_path / "flat")
    sample(3, hard=3).write(tmp_path / "$\\x$ <b>")
    config = write_config(tmp_path, ["flat", "$\\x$ <b>"], policy="thesis", episodes=3)
    (row,) = run("fit", config, tmp_path / "run", "--search", strategy, "--stages.search", "{max_epochs: 1}")
    names = {"flat": "tiny", "$\\x$ <b>": "$\\x$ <b>"}
    scores = [
        score_files(tmp_path / given, tmp_path / "run" / row["folder"] / f"{name}.plc")
        for given, name in names.items()
    ]
    assert row["test"] == fmean(score["proxy"] for score in scores)
    assert all(score["legal"] for score in scores)
    assert any("more than its 3 episodes" in note for note in row["notes"])


@pytest.mark.parametrize("strategy", ["Greedy", "Subspace"])
def test_a_small_budget_leaves_pstl_room_for_every_stage(tmp_path, strategy):
    config = write_config(tmp_path, episodes=80, start_ups=48)
    stages = ["--method", "pstl", "--search", strategy, "--stages.search", "{max_epochs: 25}"]
    (row,) = run("fit", config, tmp_path / "run", *stages)
    curves = json.loads((tmp_path / "run" / row["stages"]["target"] / "stage.json").read_text())["curves"]
    assert row["episodes"] == 80 and len(curves["target"]) > 1


def test_the_best_polish_is_kept_and_other_settings_polish_anew(tmp_path):
    module, data = MacroPlacer(episodes=2, polish=20), NetlistDataModule(str(sample().write(tmp_path)))
    data.setup("fit")
    costs = []
    for count in (1, 2, 4, 8):
        module.polishes = count
        costs.append(module.conclude(data, tmp_path)["test"])
    assert costs == sorted(costs, reverse=True) and costs[-1] < costs[0]


def test_a_resumed_run_keeps_the_polish_that_was_its_default(tmp_path):
    first = run("fit", write_config(tmp_path, episodes=3), tmp_path / "run", "--method=zero_shot")
    config = write_config(tmp_path, episodes=3, polish=None)
    assert run("fit", config, tmp_path / "run", "--resume=true") == first


def test_the_start_up_that_polishes_best_is_the_one_that_goes_on(tmp_path, monkeypatch):
    costs = []

    def worse_first(design, position, sweeps, seeds):
        """Finalists come best first, so here the last of them wins."""
        costs.append(proxy_cost(design, position).proxy)
        return polish(design, position, 300 * (len(costs) > 3 and costs[-1] == costs[3]), seeds)

    monkeypatch.setattr(episode_budget, "polish", worse_first)
    module, data = MacroPlacer(start_ups=8, polish=1000), NetlistDataModule(str(sample().write(tmp_path)))
    data.setup("fit")
    module.adapt_to(data)
    [budget] = module.budgets
    assert budget.agent and budget.spent() == 8
    assert budget.log.least == costs[3] > costs[0]


def test_episodes_of_the_source_do_not_count_when_it_is_the_target_too(tmp_path):
    config = write_config(tmp_path, ["source"], episodes=3, source_episodes=30)
    (row,) = run("fit", config, tmp_path / "run", "--method", "zero_shot")
    assert row["episodes"] == 3


@pytest.mark.parametrize(
    "option", [{"episodes": 0}, {"polish": -1}, {"polishes": 0}, {"learning_rate": -1}, {"policy": "best"}]
)
def test_bad_options_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        MacroPlacer(**option)
