"""The names, options and commands that the manuals of releases 0.1.0 and 0.2.0 show still work.

What a strategy may ask of a `Problem` is checked where tests/test_docs.py runs the manual's strategy.
"""

import inspect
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
    DatasetMetric TransferDataModule TransferModule add_taps compare
""".split()  # noqa: SIM905

MEMBERS = {
    "TransferModule": """
        metric mode monitor monitor_mode default_method unsuited_methods pretrained adapt_to attach_to
        batch_kind begin_stage trainer_defaults learning_rates search_fitness search_metric search_parameters
        fit_probe baselines run_baseline end_method conclude scores_in_conclude import_weights export_weights
        export_model anonymise
    """,
    "TransferDataModule": "full_test_dataloader pair_with fingerprint",
    "ParameterSearch": "history summary",
    "Subspace": "starts selector estimator acceptance",
    "ImageClassifier": "adapt_to end_method",
    "HealthDataModule": "pair_with seen_by",
    "search.Strategy": "start",
    "search.Search": "advance state_dict refresh findings",
}
# What Python programs pass by name. Those before a bar may be passed in that order too.
ARGUMENTS = {
    "ParameterSearch": "strategy | parameters fitness seed cache_mb incremental",
    "add_taps": "network head |",
    "compare": "module datamodule | source seeds methods trainer monitor",
    "DatasetMetric": "metric outputs | maximize",
    "HealthDataModule": "features outcomes |",
    "search.Outcome": "fitness mutation | candidates",
}
SPLIT = "split train_size test_size val_split"
PICTURES = f"{SPLIT} augment flip pixel_range"
# What a config can set, by section and class.
OPTIONS = {
    "model ImageClassifier": "backbone pretrained image_size classes transfer taps metric class_weights",
    "model OutcomeRegressor": "network",
    "model MacroPlacer": "episodes polish polishes policy soft_placer",
    "data ImageFolderDataModule": f"""
        data_dir test_dir predict_dir class_folders first_frame labels label_column file_column group sep
        header sheet {PICTURES}
    """,
    "data ArrayDataModule": f"train test predict group {PICTURES}",
    "data HealthDataModule": f"""
        features outcomes sep decimal header sheet id_column id_pattern subjects_in missing_values kind group
        feature_columns outcome_columns max_absent new_cohort split_seed input_noise {SPLIT}
    """,
    "data NetlistDataModule": "designs halo unfix_macros canvas plc",
    "search Subspace": "generations rebuild",
    "search Greedy": "generations draws scale_output",
}
NEEDED_BESIDE = {
    "ArrayDataModule": "--model ImageClassifier",
    "HealthDataModule": "--model OutcomeRegressor --data.features betas.csv",
    "NetlistDataModule": "--model MacroPlacer --data.designs ibm01",
}
CONFIGS = """
    quickstart stochasticnet wandb sweep chips/ariane133_ibm01 chips/quickstart chips/thesis
    health/gse74193_brain health/quickstart health/tcga_brca images/cifar10_stl10 images/folder
    images/mnist_usps images/mnist_usps_50 images/resnet18_stl10 images/stl10_cifar10 images/usps_mnist
""".split()  # noqa: SIM905

COHORT = """
model: {class_path: OutcomeRegressor}
source: {class_path: HealthDataModule, init_args: {features: survey.xlsx, outcomes: outcomes.csv}}
data: {class_path: HealthDataModule, init_args: {features: betas.csv.gz, outcomes: outcomes.csv}}
"""
WHOLE = """
model: {class_path: ImageClassifier}
source: {class_path: MNISTDataModule}
data: {class_path: USPSDataModule}
search: {class_path: Subspace}
search_options: {parameters: null, fitness: null, incremental: true, cache_mb: 1024}
trainer: {max_epochs: 50}
patience: 20
stages:
  source: {max_epochs: 10, patience: 3}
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
    "fit --config whole.yaml --source_weights m.ckpt": "source_weights: m.ckpt",
    "fit --data ImageFolderDataModule --data.data_dir photos": "backbone: timm/resnet18",
    "compare --jobs 2 --monitor val_f1 --rate_factors '[1,4]'": "monitor: val_f1",
    f"compare {DIGITS} --methods '[scratch,zero_shot,finetune,linear_probe,lp_ft,search,pstl]'": "- lp_ft",
    f"fit {FOLDER} --data.data_dir scans --data.labels scans.csv --data.label_column diagnosis "
    "--data.group patient --data.pixel_range '[-1000,400]'": "group: patient",
    f"fit {FOLDER} --model.taps false --model.metric f1 --model.class_weights balanced": "taps: false",
    f"fit {DIGITS} --model.metric balanced_accuracy --model.transfer convolutions": "transfer: convolutions",
    f"fit {DIGITS} --model.metric auroc --model.backbone torchvision/resnet18": "metric: auroc",
    f"export {FOLDER} --ckpt_path m.ckpt --output model.onnx": "output: model.onnx",
    f"fit {CHIPS} --data.canvas '{{columns: 40, rows: 40}}' --data.halo 2 --model.polish 1000": "rows: 40",
    f"fit {DIGITS} {WANDB} --trainer.logger.log_model all --trainer.logger.checkpoint_name mine "
    "--trainer.logger.prefix p": "checkpoint_name: mine",
    "compare --config cohort.yaml --methods '[scratch,ridge,median]' --model.network lstm": "network: lstm",
    "fit --config cohort.yaml --data.sheet '{features: survey, outcomes: lab}' --data.kind methylation "
    "--data.missing_values '{drinks: [99], \"*\": [refused]}' --data.subjects_in rows": "outcomes: lab",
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


def imported(name):
    module, _, member = f"pstl_lightning.{name}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{member}")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_can_be_imported(name):
    assert callable(imported(name))


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_has_its_members(name):
    assert set(MEMBERS[name].split()) <= set(dir(imported(name)))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_call_takes_its_arguments(name):
    in_order, by_name = (part.split() for part in ARGUMENTS[name].split("|"))
    bound = inspect.signature(imported(name)).bind(*in_order, **{key: key for key in by_name})

    assert bound.arguments == {key: key for key in in_order + by_name}


@pytest.mark.parametrize("part", OPTIONS)
def test_a_config_takes_a_class_with_its_options(part, capsys):
    section, name = part.split()
    command = f"fit --{section} {name} {NEEDED_BESIDE.get(name, '')} --print_config"
    config = yaml.safe_load(printed_by(command, capsys))

    assert set(OPTIONS[part].split()) <= config[section]["init_args"].keys()


def test_the_configs_are_shipped():
    folder = Path(__file__).parents[2] / "configs"

    assert [name for name in CONFIGS if not (folder / f"{name}.yaml").exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_understood(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("cohort.yaml").write_text(COHORT)
    Path("whole.yaml").write_text(WHOLE)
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
        ("score --help", "--halo"),
    ],
)
def test_help_lists_the_options(command, option, capsys):
    assert option in printed_by(command, capsys)
