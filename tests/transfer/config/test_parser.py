import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pytorch_lightning import LightningDataModule

from pstl_lightning import Greedy, cli


def printed_config(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        cli.main(["fit", *args, "--print_config"])
    assert stop.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (("--epochs", 3), "--epochs"),
        (("--model", "ImageClasifier"), "ImageClassifier"),
        (("--model", "nowhere.Net"), "nowhere"),
        (("--seeds", 5), "compare"),
        (("--trainer.max_epochs", "many"), '"trainer.max_epochs": Expected'),
        (("--data", "USPSDataModule", "--data.batch_size", 0), "error: data: batch_size"),
        (("--model.depth", 3), "depth"),
        (("--method", "ridge"), "Choose from scratch"),
        (("--monitor", "val_bleu"), "but val_loss"),
        (("--rate_factors", "[0]"), "positive"),
        (("--trainer.limit_train_batches", 0), "limit_train_batches"),
        (("--trainer.accumulate_grad_batches", 0), "accumulate_grad_batches"),
        (("--trainer.val_check_interval", 0), "val_check_interval"),
        (("--stages.search.check_val_every_n_epoch", 0), "search stage"),
        (("--model", "ImageClassifier"), "ImageClassifier fails on the data of Blobs"),
        (("--model", "OutcomeRegressor", "--data", "HandwrittenDigitsDataModule"), "serves images"),
        (("--data", "HandwrittenDigitsDataModule"), "plain.py, line"),
        (("--search", "Greedy", "--search.population", 0), "population"),
        (("--search_options.parameters", "encoder.*"), "encoder.*"),
        (("--stages.target.max_epoch", 3), "max_epoch"),
        (("--stages.target.devices", 2), "trainer.devices"),
        (("--stages.target.gradient_clip_algorithm", "both"), "both"),
        (("--trainer.accelerator", "abacus"), "abacus"),
        (
            ("--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp_spawn"),
            "--trainer.strategy ddp",
        ),
        (("--source_weights", "lost.ckpt"), "lost.ckpt"),
        (("--source", "null"), "source_weights"),
        (("--metric", "bleu"), "test_acc"),
        (("--seed_everything", -1), "seed_everything"),
        (("--resume", "true"), "--output"),
        (("--config", "lost.yaml"), "configs/quickstart.yaml"),
    ],
)
def test_bad_input_is_named_before_anything_is_trained_or_written(project, refused, fits, args, named):
    assert named in refused(project.call, "fit", *args)
    assert not fits and list(project.folder.iterdir()) == [project.config]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("model: [", "not valid YAML"),
        ("- 1", "not a config"),
        ("format: 99\nnew: 1", "Upgrade"),
        ("# nothing", "is empty"),
        ("trainer: {max_epochs: 2}\ntrainer: {precision: 32}", "line 2 gives trainer a second time"),
        ("data: {class_path: USPSDataModule, train_size: 5}", "train_size beside class_path"),
    ],
)
def test_a_bad_config_file_is_named(project, refused, text, named):
    project.config.write_text(text)

    message = refused(project.call, "fit")
    assert named in message and "task.yaml" in message


def test_the_quickstart_is_the_default_and_leaks_into_no_other_config(project, capsys):
    project.write(source=None)

    assert "FontDigits" in printed_config(capsys)["source"]["class_path"]
    assert "FontDigits" in printed_config(capsys, "--config", "configs/wandb.yaml")["source"]["class_path"]
    assert not printed_config(capsys, "--config", "task.yaml").get("source")
    assert not printed_config(capsys, "--model", "ImageClassifier", "--data", "USPSDataModule").get("source")


def test_other_data_never_inherits_the_quickstart(capsys, refused):
    config = printed_config(capsys, "--data", "ImageFolderDataModule", "--data.data_dir", "photos")

    assert not config.get("source") and config["data"]["init_args"]["data_dir"] == "photos"
    assert config["model"]["init_args"]["image_size"] is None
    assert "Give --model" in refused(cli.main, ["fit", "--data=USPSDataModule"])


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (("--trainer.limit_train_batches", 0.1), "limit_train_batches"),
        (("--trainer.val_check_interval", 500), "val_check_interval"),
        (("--trainer.callbacks", "EarlyStopping", "--trainer.callbacks.monitor", "absent"), "absent"),
        (("--trainer.callbacks", "ModelCheckpoint", "--trainer.callbacks.monitor", "absent"), "absent"),
    ],
)
def test_what_lightning_refuses_while_it_runs_gets_no_traceback(project, refused, args, named):
    assert named in refused(project.call, "fit", *args)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ("fit --data.split half", "one of 'limited', 'enough'"),
        ("fit --data.train_size -3", "train_size"),
        ("fit --data.data_dir photos", "--config"),
        ("fit --model OutcomeRegressor", "--config"),
        ("fit --data ImageFolderDatamodule", "Use ImageFolderDataModule"),
        ("fit --config configs/quickstart.yaml --data ImageClassifier", "Give a LightningDataModule"),
        ("predict --ckpt_path model.ckpt --data.predict new", "config.yaml as --config"),
    ],
)
def test_an_error_names_its_cause_and_no_class_that_was_not_asked_for(project, refused, args, named):
    message = refused(cli.main, args.split())

    assert named in message and "Digits" not in message and "subclass" not in message


@pytest.mark.parametrize("command", ["validate", "test", "predict", "export"])
def test_a_checkpoint_of_another_task_than_the_quickstart_asks_for_its_config(
    compared, project, refused, command
):
    folder = compared.folder / "all"
    message = refused(cli.main, [command, f"--ckpt_path={folder}/seed0/scratch/target/model.ckpt"])

    assert f"--config {folder / 'config.yaml'}" in message and "ImageClassifier" not in message


@pytest.mark.parametrize(
    ("command", "output", "named"),
    [("export", "coef.csv", ".onnx"), ("export", "model", ".pt2"), ("predict", "answers.xlsx", ".csv")],
)
def test_an_output_of_an_unknown_format_is_refused(compared, project, refused, command, output, named):
    checkpoint = compared.folder / "all/seed0/source/model.ckpt"

    assert named in refused(project.call, command, "--ckpt_path", checkpoint, "--output", output)
    assert not Path(output).exists()


def test_a_config_is_utf_8_whatever_the_systems_encoding(project, capsys, monkeypatch):
    def as_on_windows(file, mode="r", *args, encoding=None, own=open, **kwargs):
        return own(file, mode, *args, encoding=encoding or (None if "b" in mode else "cp1252"), **kwargs)

    project.config.write_text(project.config.read_text() + "metric: précision\n", encoding="utf-8")
    monkeypatch.setattr("builtins.open", as_on_windows)
    monkeypatch.setattr("locale.getpreferredencoding", lambda *_: "cp1252")

    assert printed_config(capsys, "--config", "task.yaml")["metric"] == "précision"


def test_running_out_of_memory_has_a_message_of_its_own(project, capsys):
    with pytest.raises(SystemExit) as stop:
        project.call("fit", "--model.width", 2**45)

    assert stop.value.code == 1 and "not enough memory" in capsys.readouterr().err


def test_a_strategy_keeps_its_own_defaults(capsys):
    assert (
        printed_config(capsys, "--search", "Greedy")["search"]["init_args"]["generations"]
        == Greedy().generations
    )


@pytest.mark.parametrize("args", [["--help"], ["compare", "--help"], ["predict", "-h"], ["score", "--help"]])
def test_help_answers(capsys, args):
    with pytest.raises(SystemExit) as stop:
        cli.main(args)

    assert stop.value.code == 0 and "usage: python -m pstl_lightning" in capsys.readouterr().out


def test_short_names_resolve_in_a_new_process_and_are_stored_as_public_paths(tmp_path):
    args = ["fit", "--config", "configs/chips/thesis.yaml", "--print_config"]
    done = subprocess.run([sys.executable, "-m", "pstl_lightning", *args], cwd=tmp_path, capture_output=True)

    config = yaml.safe_load(done.stdout)
    assert config["model"]["class_path"] == "pstl_lightning.MacroPlacer"
    assert config["data"]["class_path"] == "pstl_lightning.NetlistDataModule"


class MNISTDataModule(LightningDataModule):
    """Another package's class with a built-in one's name, as Bolts has."""


@pytest.mark.parametrize(
    "args",
    [
        ["--config", "configs/images/mnist_usps.yaml"],
        ["--source", "MNISTDataModule"],
        ["--source.class_path=MNISTDataModule"],
        ["--source={class_path: MNISTDataModule}"],
    ],
)
def test_a_short_name_means_the_built_in_class_whatever_else_is_imported(capsys, args):
    assert printed_config(capsys, *args)["source"]["class_path"] == "pstl_lightning.MNISTDataModule"


@pytest.mark.parametrize(
    ("args", "stored"),
    [([], "search.Subspace"), (["--search=Subspace"], "Subspace"), (["--search=Greedy"], "Greedy")],
)
def test_a_strategy_is_spelt_as_released_runs_store_it_so_that_they_resume(capsys, args, stored):
    assert printed_config(capsys, *args)["search"]["class_path"] == f"pstl_lightning.{stored}"


def test_a_value_that_is_no_class_keeps_its_spelling(capsys):
    config = printed_config(capsys, "--metric", "Greedy", "--model.dict_kwargs.search=Greedy")

    assert config["metric"] == config["model"]["dict_kwargs"]["search"] == "Greedy"


def imported_by(folder, *args):
    code = "import json, sys; from pstl_lightning import cli\ntry: cli.main(sys.argv[1:])\n"
    code += "finally: print(json.dumps(list(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", code, *args], cwd=folder, capture_output=True, text=True)
    return set(json.loads(done.stdout.splitlines()[-1]))


def test_an_image_run_loads_neither_wandb_nor_another_domain(tmp_path):
    imported = imported_by(tmp_path, "fit", "--method", "zero_shot", "--trainer.max_epochs", "1")

    assert list(Path(tmp_path).glob("runs/quickstart-*/report.html"))
    assert not imported & {"wandb", "numba"}


def test_score_loads_no_torch(tmp_path):
    imported = imported_by(tmp_path, "score", "netlist.pb.txt", "design.plc")

    assert "pstl_lightning.placement" in imported and "torch" not in imported
