"""The commands of ``python -m pstl_lightning``. Each imports what it needs, so ``score`` starts fast."""

import json
import sys
from argparse import ArgumentError
from collections.abc import Sequence
from functools import partial

from jsonargparse import ArgumentParser

from pstl_lightning.errors import InputError, is_out_of_memory

COMMANDS = {
    "fit": "Run one method and save the adapted model.",
    "compare": "Run several methods over several seeds, and report how they differ from fine-tuning.",
    "validate": "Score a checkpoint on the validation data.",
    "test": "Score a checkpoint on the test data.",
    "predict": "Write a checkpoint's predictions as CSV.",
    "export": "Write a checkpoint as safetensors, ONNX or a torch program.",
    "score": "Print a placement's proxy cost, and whether it is legal, as JSON.",
}
TRANSFER_COMMANDS = COMMANDS.keys() - {"score"}


def main(args: Sequence[str] | None = None) -> None:
    """Run the command in ``args`` (default: the command line). Any failure raises ``SystemExit``."""
    args = list(sys.argv[1:] if args is None else args)
    try:
        if args and args[0] in TRANSFER_COMMANDS:
            _transfer(args[0], args[1:])
        else:
            _score(args)
    except (InputError, OSError, ArgumentError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Lower data.batch_size or search_options.cache_mb, or use a smaller model."
        print(f"error: There is not enough memory. {remedy}", file=sys.stderr)
        raise SystemExit(1) from None


def _root_parser(command: str, own: ArgumentParser) -> ArgumentParser:
    """Only ``command`` gets its options, as ``own``: the others' would import torch for ``score``."""
    root = ArgumentParser(
        prog="python -m pstl_lightning",
        description="Adapt a trained network to a small task by searching its weights with forward passes.",
        epilog="Without --config, a command runs the quickstart.",
        exit_on_error=False,
    )
    commands = root.add_subcommands(dest="command")
    for name, description in COMMANDS.items():
        commands.add_subcommand(name, own if name == command else ArgumentParser(), help=description)
    return root


def _transfer(command: str, args: list[str]) -> None:
    from pstl_lightning.transfer import console, experiment, inference
    from pstl_lightning.transfer.config.files import blaming_no_config
    from pstl_lightning.transfer.config.parser import parse_config

    action = experiment.run if command in ("fit", "compare") else vars(inference)[command]
    with console.console():
        config = parse_config(partial(_root_parser, command), command, COMMANDS[command], args)
        with blaming_no_config(config.implied, command):
            action(config)


def _score(args: list[str]) -> None:
    parser = ArgumentParser(description=COMMANDS["score"])
    parser.add_argument("netlist", help="The design's netlist.")
    parser.add_argument("plc", help="Its placement.")
    parser.add_argument("--halo", type=float | None, help="The least gap between hard macros, in microns.")
    files = _root_parser("score", parser).parse_args(args).score

    from pstl_lightning.placement import score_files

    print(json.dumps(score_files(files.netlist, files.plc, files.halo)))
