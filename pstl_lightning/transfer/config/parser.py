"""The options of the commands that take a config."""

import pkgutil
from argparse import ArgumentError
from collections.abc import Callable
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import PositiveInt
from pytorch_lightning.cli import LightningArgumentParser

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.errors import InputError
from pstl_lightning.packages import PACKAGES, package_of
from pstl_lightning.search import Strategy
from pstl_lightning.transfer.config.files import blaming_no_config, resolve_configs
from pstl_lightning.transfer.config.options import Config, condense
from pstl_lightning.transfer.config.parsed import ParsedConfig
from pstl_lightning.transfer.config.short_names import CLASSES, PARSER_MODE, expand_args, no_such_class
from pstl_lightning.transfer.methods import METHODS, TRAINED_STAGES
from pstl_lightning.transfer.storage.formats import FORMAT

# One config file serves every command, but on the command line these would be ignored in silence.
_NOT_FOR = {"fit": {"--seeds", "--methods", "--strategies", "--jobs"}, "compare": {"--method"}}
_OUTPUT_HELP = {
    "predict": "The CSV file to write, or a folder for predictions.csv. Default: a new folder under runs/.",
    "export": "A .safetensors, .onnx or .pt2 file. Default: the checkpoint's name, ending in .safetensors.",
}


def command_parser(command: str, description: str, package: Any) -> LightningArgumentParser:
    """Return a command's parser. It builds nothing, because every stage needs objects of its own."""
    usage = f"python -m pstl_lightning {command} [--config FILE] [--print_config] [--OPTION VALUE ...]"
    epilog = f"Built-in classes: {', '.join(CLASSES)}."
    parser = LightningArgumentParser(description=description, usage=usage, epilog=epilog, exit_on_error=False)
    add = parser.add_argument
    add("-c", "--config", action="config", help="A YAML file of options. Later files and options win.")
    add("--format", type=int, default=FORMAT, help="The version of the config's layout.")
    add("--seed_everything", type=int, default=0, help="Seeds the splits, the weights and the search.")
    if command in ("fit", "compare"):
        add("--output", type=str | None, help="The run folder. Default: a new one under runs/.")
        add("--resume", type=bool, default=False, help="Continue the run in --output.")
    else:
        add("--ckpt_path", type=str, required=True, help="A checkpoint that fit or compare saved.")
        if command in _OUTPUT_HELP:
            add("--output", type=str | None, help=_OUTPUT_HELP[command])
    names = f"{', '.join(METHODS)} or one of the model's baselines"
    add("--method", type=str | None, help=f"What fit runs: {names}. Default: the model's choice, or search.")
    add("--methods", type=list[str] | None, help="What compare runs. Default: all that the model offers.")
    strategies = "What compare runs search and pstl under. Default: the configured one, Subspace and Greedy."
    add("--strategies", type=list[str] | None, help=strategies)
    add("--seeds", type=PositiveInt, default=3, help="How many seeds compare runs, from seed_everything.")
    add("--jobs", type=PositiveInt, default=1, help="How many methods compare runs at once, on a core each.")
    parser.add_class_arguments(
        package.Trainer, "trainer", fail_untyped=False, instantiate=False, sub_configs=True
    )
    # "auto" would start DDP on a machine with several GPUs, and so change the batch size.
    parser.set_defaults({"trainer.devices": 1})
    parser.add_subclass_arguments(package.LightningModule, "model", fail_untyped=False, required=True)
    for section in ("data", "source"):
        either = tuple(own.LightningDataModule for own in PACKAGES)
        parser.add_subclass_arguments(either, section, fail_untyped=False)
    add("--source_weights", type=str | None, help="A checkpoint or safetensors file, in place of source.")
    parser.add_subclass_arguments(Strategy, "search")
    parser.add_class_arguments(
        ParameterSearch, "search_options", skip={"strategy", "seed"}, instantiate=False
    )
    patience = "Stop training after this many validations without a gain. Default: the model's, or 20."
    add("--patience", type=PositiveInt | None, help=patience)
    for stage in TRAINED_STAGES:
        add(
            f"--stages.{stage}", type=dict[str, Any] | None, help="This stage's Trainer options and patience."
        )
    add("--metric", type=str | None, help="Compare by the logged test_<metric>. Default: the model's.")
    add("--mode", type=Literal["max", "min"] | None, help="Whether the metric should be high or low.")
    monitor = "The value, logged in validation, that picks the epoch and the rate. Default: the model's."
    add("--monitor", type=str | None, help=monitor)
    add("--monitor_mode", type=Literal["max", "min"] | None, help="Whether that should be high or low.")
    factors = "Multiples of its rates to try, for a model without learning_rates. Default: powers of 4."
    add("--rate_factors", type=list[float] | None, help=factors)
    return parser


def parse_config(
    within: Callable[[ArgumentParser], ArgumentParser], command: str, description: str, args: list[str]
) -> Config:
    """Parse a command's ``args``. ``within`` puts its parser in the root's. ``--help`` prints and exits."""
    for option in sorted(_NOT_FOR.get(command, set()) & {arg.partition("=")[0] for arg in args}):
        raise InputError(
            f"{command} takes no {option}. fit runs one --method, compare --methods over --seeds."
        )
    line = resolve_configs(args)
    package = _package(line.model)
    parser = command_parser(command, description, package)
    root = within(parser)
    root.parser_mode = PARSER_MODE
    # As a default, Subspace would hand its own defaults on to any strategy that replaces it.
    with blaming_no_config(line.implied, command):
        options = _parse(root, [command, "--search=pstl_lightning.search.Subspace", *line.args])[command]
    config = ParsedConfig(parser, options, command, args, line.name, package)
    config.implied = line.implied
    return config


def _package(class_path: str) -> Any:
    """The Trainer's callbacks and loggers must come from the module's package, so it is found first."""
    try:
        return package_of(pkgutil.resolve_name(class_path) if "." in class_path else None)
    except (ImportError, AttributeError, ValueError):  # The parser will say what is wrong.
        return package_of(None)


def _parse(root: ArgumentParser, args: list[str]) -> Namespace:
    try:
        return root.parse_args(expand_args(args))
    except ArgumentError as error:
        message = condense(error)
    if unknown := message.partition("Expected a dot import path string: ")[2].partition(" ")[0]:
        message = no_such_class(unknown)
    raise InputError(f"{message}\nSee python -m pstl_lightning {args[0]} --help.")
