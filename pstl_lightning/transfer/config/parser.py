"""The options of the commands that take a config."""

import difflib
import re
from argparse import ArgumentError
from typing import Any, Literal

from jsonargparse.typing import PositiveInt
from pytorch_lightning import LightningDataModule
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI

from pstl_lightning import datamodules, modules
from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.errors import InputError
from pstl_lightning.search import Strategy
from pstl_lightning.transfer.config.files import resolve_configs
from pstl_lightning.transfer.config.options import Config, condense
from pstl_lightning.transfer.methods import METHODS, TRAINED_STAGES
from pstl_lightning.transfer.storage.formats import FORMAT

# One config file serves every command, but on the command line these would be ignored in silence.
_NOT_FOR = {"fit": {"--seeds", "--methods", "--strategies"}, "compare": {"--method"}}
_OUTPUT_HELP = {
    "predict": "The CSV file to write, or a folder for predictions.csv. Default: a new folder under runs/.",
    "export": "The file to write. Default: the checkpoint's name, ending in .safetensors.",
}


class TransferCLI(LightningCLI):
    """Parse one command's options. Nothing is built here, because every stage needs objects of its own."""

    def __init__(self, command: str, description: str, args: list[str]) -> None:
        self.command = command
        super().__init__(
            args=args,
            run=False,
            seed_everything_default=0,
            # "auto" would start DDP on a machine with several GPUs, and so change the batch size.
            trainer_defaults={"devices": 1},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "prog": f"python -m pstl_lightning {command}",
                "description": description,
                "usage": "%(prog)s [--config FILE] [--print_config] [--OPTION VALUE ...]",
                "exit_on_error": False,
            },
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--format", type=int, default=FORMAT, help="The version of the config's layout.")
        add("--seed_everything", type=int, default=0, help="Seeds the splits, the weights and the search.")
        if self.command in ("fit", "compare"):
            add("--output", type=str | None, help="The run folder. Default: a new one under runs/.")
            add("--resume", type=bool, default=False, help="Continue the run in --output.")
        else:
            add("--ckpt_path", type=str, required=True, help="A checkpoint that fit or compare saved.")
            if self.command in _OUTPUT_HELP:
                add("--output", type=str | None, help=_OUTPUT_HELP[self.command])
        names = f"{', '.join(METHODS)} or one of the model's baselines"
        add("--method", type=str, default="pstl", help=f"What fit runs: {names}.")
        add("--methods", type=list[str] | None, help="What compare runs. Default: all that the model offers.")
        add(
            "--strategies",
            type=list[str] | None,
            help="The strategies that compare runs search and pstl under. Default: all.",
        )
        add("--seeds", type=PositiveInt, default=3, help="How many seeds compare runs, from seed_everything.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        parser.add_lightning_class_args(LightningDataModule, "source", subclass_mode=True, required=False)
        add(
            "--source_weights",
            type=str | None,
            help="A checkpoint or safetensors file to start from, in place of training on source.",
        )
        parser.add_subclass_arguments(Strategy, "search")
        parser.add_class_arguments(
            ParameterSearch, "search_options", skip={"strategy", "seed"}, instantiate=False
        )
        add(
            "--patience",
            type=PositiveInt | None,
            help="Stop training after this many validations without a gain. Default: the model's, or 20.",
        )
        for stage in TRAINED_STAGES:
            add(
                f"--stages.{stage}",
                type=dict[str, Any] | None,
                help=f"Trainer options, and patience, for the {stage} stage alone.",
            )
        add("--metric", type=str | None, help="Compare by the logged test_<metric>. Default: the model's.")
        add("--mode", type=Literal["max", "min"] | None, help="Whether the metric should be high or low.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        # As a default, Subspace would hand its own defaults on to any strategy that replaces it.
        self.config = parser.parse_args(["--search=pstl_lightning.search.Subspace", *args])
        if not 0 <= self.config.seed_everything < 2**31:
            raise InputError(f"--seed_everything must be from 0 to {2**31 - 1}.")

    def instantiate_classes(self) -> None:
        """Leave that to ``Config.build``."""


def parse_config(command: str, description: str, args: list[str]) -> Config:
    """Parse a command's arguments. ``--help`` and ``--print_config`` print their answer and exit."""
    line = resolve_configs(args)
    for option in sorted(_NOT_FOR.get(command, set()) & {arg.partition("=")[0] for arg in args}):
        raise InputError(
            f"{command} takes no {option}. fit runs one --method, compare --methods over --seeds."
        )
    ours = {name: package for package in (modules, datamodules) for name in getattr(package, "__all__", ())}
    # A short class name resolves once its class is imported. Other domains' imports would only cost time.
    wants_help = line.words & {"h", "help"}
    for names in (ours.keys() if wants_help else ours.keys() & line.words, ours.keys()):
        for name in names:
            getattr(ours[name], name)
        try:
            cli = TransferCLI(command, description, line.args)
        except ArgumentError as error:
            message = condense(error)
        else:
            return Config(cli.parser, cli.config, command, args, line.name)
    raise InputError(_explain(message, command, [*ours, "Greedy", "Subspace"]))


def _explain(message: str, command: str, classes: list[str]) -> str:
    if unknown := re.search(r"Expected a dot import path string: (\w+)", message):
        close = difflib.get_close_matches(unknown[1], classes, cutoff=0.5) or classes
        return (
            f"There is no class {unknown[1]} for that option. Use {' or '.join(close)}, "
            "or give your own class as module.Class."
        )
    return f"{message}\nSee python -m pstl_lightning {command} --help."
