"""The options of the commands that take a config."""

import difflib
from argparse import ArgumentError
from typing import Any, Literal

from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import PositiveInt
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser

import pstl_lightning
from pstl_lightning import datamodules, modules
from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.errors import InputError
from pstl_lightning.search import Strategy
from pstl_lightning.transfer.config.files import resolve_configs
from pstl_lightning.transfer.config.options import Config, condense
from pstl_lightning.transfer.methods import METHODS, TRAINED_STAGES
from pstl_lightning.transfer.storage.formats import FORMAT

_CLASSES = [*modules.__all__, *datamodules.__all__, "Greedy", "Subspace"]
# One config file serves every command, but on the command line these would be ignored in silence.
_NOT_FOR = {"fit": {"--seeds", "--methods", "--strategies"}, "compare": {"--method"}}
_OUTPUT_HELP = {
    "predict": "The CSV file to write, or a folder for predictions.csv. Default: a new folder under runs/.",
    "export": "A .safetensors, .onnx or .pt2 file. Default: the checkpoint's name, ending in .safetensors.",
}


def command_parser(command: str, description: str) -> LightningArgumentParser:
    """Return a command's parser. It builds nothing, because every stage needs objects of its own."""
    usage = f"python -m pstl_lightning {command} [--config FILE] [--print_config] [--OPTION VALUE ...]"
    epilog = f"Built-in classes: {', '.join(_CLASSES)}."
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
    add("--method", type=str, default="pstl", help=f"What fit runs: {names}.")
    add("--methods", type=list[str] | None, help="What compare runs. Default: all that the model offers.")
    add("--strategies", type=list[str] | None, help="What compare runs search and pstl under. Default: all.")
    add("--seeds", type=PositiveInt, default=3, help="How many seeds compare runs, from seed_everything.")
    parser.add_lightning_class_args(Trainer, "trainer")
    # "auto" would start DDP on a machine with several GPUs, and so change the batch size.
    parser.set_defaults({"trainer.devices": 1})
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    parser.add_lightning_class_args(LightningDataModule, "source", subclass_mode=True, required=False)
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
    return parser


def parse_config(
    root: ArgumentParser, parser: LightningArgumentParser, command: str, args: list[str]
) -> Config:
    """Parse ``args`` for the subcommand of ``root`` that ``parser`` serves. ``--help`` prints and exits."""
    for option in sorted(_NOT_FOR.get(command, set()) & {arg.partition("=")[0] for arg in args}):
        raise InputError(
            f"{command} takes no {option}. fit runs one --method, compare --methods over --seeds."
        )
    resolved, name = resolve_configs(args)
    # As a default, Subspace would hand its own defaults on to any strategy that replaces it.
    options = _parse(root, [command, "--search=pstl_lightning.search.Subspace", *resolved], _CLASSES)[command]
    if not 0 <= options.seed_everything < 2**31:
        raise InputError(f"--seed_everything must be from 0 to {2**31 - 1}.")
    return Config(parser, options, command, args, name)


def _parse(root: ArgumentParser, args: list[str], untried: list[str]) -> Namespace:
    """A short class name resolves once its class is imported, and other domains would only cost time."""
    try:
        return root.parse_args(args)
    except ArgumentError as error:
        message = condense(error)
    unknown = message.partition("Expected a dot import path string: ")[2].partition(" ")[0]
    if unknown in untried:
        pstl_lightning.__getattr__(unknown)
        return _parse(root, args, [name for name in untried if name != unknown])
    if unknown:
        close = " or ".join(difflib.get_close_matches(unknown, _CLASSES, cutoff=0.5) or _CLASSES)
        message = f"There is no class {unknown} for that option. Use {close}, or your own as module.Class."
    raise InputError(f"{message}\nSee python -m pstl_lightning {args[0]} --help.")
