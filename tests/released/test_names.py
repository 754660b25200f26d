"""The names and commands that the manual of release 0.1.0 shows still work."""

import pkgutil
import shlex
from pathlib import Path

import pytest
import yaml

from pstl_lightning.cli import main

NAMES = """
    ArrayDataModule CIFAR10DataModule FontDigitsDataModule Greedy HandwrittenDigitsDataModule HealthDataModule
    ImageClassifier ImageDataModule ImageFolderDataModule InputError MNISTDataModule MacroPlacer
    NetlistDataModule OutcomeRegressor ParameterSearch STL10DataModule SearchLoop Strategy Subspace
    USPSDataModule callbacks.best_weights.BestWeights cli.main datamodules.health.HealthDataModule
    errors.InputError modules.outcome_regressor.OutcomeRegressor placement.environment.PlacementEnv
    search.Greedy search.Outcome search.Problem search.Search search.Strategy search.Subspace
    search.randomness.generator search.strategy.beats seeding.run_seed transfer.comparison.Estimate
""".split()  # noqa: SIM905

COHORT = """
model: {class_path: OutcomeRegressor}
source: {class_path: HealthDataModule, init_args: {features: survey.xlsx, outcomes: outcomes.csv}}
data: {class_path: HealthDataModule, init_args: {features: betas.csv.gz, outcomes: outcomes.csv}}
"""
DIGITS, FOLDER = "--config configs/images/mnist_usps.yaml", "--config configs/images/folder.yaml"
CHIPS, WANDB = "--config configs/chips/ariane133_ibm01.yaml", "--config configs/wandb.yaml"
# Each command, with one setting that it must arrive at. tests/test_configs.py runs the configs themselves.
COMMANDS = {
    f"fit {DIGITS} --method scratch --seed_everything 4 --output o --resume true": "method: scratch",
    f"fit {DIGITS} --data.train_size 50 --data.augment 0 --model.transfer all": "train_size: 50",
    f"fit {DIGITS} --stages.source.max_epochs 7 --stages.search.check_val_every_n_epoch 2": "max_epochs: 7",
    f"fit {DIGITS} --trainer.devices 2 --trainer.strategy ddp --trainer.precision bf16-mixed": "bf16-mixed",
    f"fit {DIGITS} --metric mine --mode min": "metric: mine",
    f"compare {DIGITS} --seeds 5 --methods '[finetune,search]' --strategies '[Subspace]'": "seeds: 5",
    f"fit {FOLDER} --data.data_dir photos --output runs/photos": "data_dir: photos",
    f"predict {FOLDER} --data.predict_dir new --ckpt_path m.ckpt --output new.csv": "predict_dir: new",
    f"compare {CHIPS} --data.designs chips/ibm02": "designs: chips/ibm02",
    f"fit {CHIPS} --model.policy thesis --model.soft_placer force_directed": "policy: thesis",
    "compare --config configs/stochasticnet.yaml --methods '[scratch,finetune]'": "backbone: stochasticnet",
    f"compare --config configs/quickstart.yaml {WANDB} --trainer.logger.project mine "
    "--trainer.logger.log_model true": "project: mine",
    "fit --config cohort.yaml --data.split enough --source.split enough": "split: enough",
    "predict --config cohort.yaml --ckpt_path m.ckpt --data.features new.csv": "features: new.csv",
    **{
        f"{command} --config cohort.yaml --ckpt_path m.ckpt": "features: betas.csv.gz"
        for command in ("validate", "test", "export")
    },
}


def printed_by(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(shlex.split(command))
    assert stopped.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_a_name_can_be_imported(name):
    module, _, member = f"pstl_lightning.{name}".rpartition(".")

    assert callable(pkgutil.resolve_name(f"{module}:{member}"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_understood(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("cohort.yaml").write_text(COHORT)
    config = printed_by(f"{command} --print_config", capsys)

    assert COMMANDS[command] in config and "class_path" in yaml.safe_load(config)["model"]


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("fit --model.help ImageClassifier", "backbone"),
        ("fit --model.help MacroPlacer", "soft_placer"),
        ("fit --data.help HealthDataModule", "id_pattern"),
        ("fit --data.help ImageFolderDataModule", "predict_dir"),
        ("fit --data.help NetlistDataModule", "designs"),
        ("compare --help", "--seeds"),
        ("score --help", "netlist"),
    ],
)
def test_help_lists_the_options(command, option, capsys):
    assert option in printed_by(command, capsys)
