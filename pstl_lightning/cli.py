"""The commands of ``python -m pstl_lightning``. Each imports what it needs, so ``score`` starts fast."""

import argparse
import json
import sys
from collections.abc import Sequence

from pstl_lightning.errors import InputError

COMMANDS = {
    "fit": "Run one method and save the adapted model.",
    "compare": "Run several methods over several seeds, and report how they differ from fine-tuning.",
    "validate": "Score a checkpoint on the validation data.",
    "test": "Score a checkpoint on the test data.",
    "predict": "Write a checkpoint's predictions as CSV.",
    "export": "Write a checkpoint's weights as safetensors.",
    "score": "Print a placement's proxy cost, and whether it is legal, as JSON.",
}


def main(args: Sequence[str] | None = None) -> None:
    """Run the command in ``args`` (default: the command line). Any failure raises ``SystemExit``."""
    args = list(sys.argv[1:] if args is None else args)
    command = _command_parser().parse_args(args[:1]).command
    try:
        if command == "score":
            _score(args[1:])
        else:
            _transfer(command, args[1:])
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m pstl_lightning",
        description="Adapt a trained network to a small task by searching its weights with forward passes.",
        epilog="Each command has its own --help. Without --config, it runs the quickstart.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    return parser


def _transfer(command: str, args: list[str]) -> None:
    from pstl_lightning.transfer import console, experiment, inference
    from pstl_lightning.transfer.config.parser import parse_config

    actions = {
        "fit": experiment.run,
        "compare": experiment.run,
        "validate": inference.validate,
        "test": inference.test,
        "predict": inference.predict,
        "export": inference.export,
    }
    with console.quiet_lightning(), console.showing_notes():
        actions[command](parse_config(command, COMMANDS[command], args))


def _score(args: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m pstl_lightning score", description=COMMANDS["score"])
    parser.add_argument("netlist", help="The design's netlist.")
    parser.add_argument("plc", help="Its placement.")
    files = parser.parse_args(args)

    from pstl_lightning.placement import score_files

    print(json.dumps(score_files(files.netlist, files.plc)))
