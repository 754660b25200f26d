"""A parsed config, from which each stage builds objects of its own."""

import re
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.cli import LightningArgumentParser

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.methods import TRAINED_STAGES

_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>"
    r"|Problem with given|Expected a path but"
)


def condense(error: Exception) -> str:
    """Return the cause in a message of the parser's, without its list of every type that it tried."""
    lines = [line.strip().removeprefix("- ") for line in str(error).splitlines()]
    text = " ".join(line for line in lines if line and not _PARSER_NOISE.match(line))
    return re.sub(
        r'Parser key "(.+?)"|<class \'(.+?)\'>|typing\.Literal', lambda m: m[1] or m[2] or "value in ", text
    )


@contextmanager
def blame(option: str) -> Iterator[None]:
    """Report a value that a constructor refuses as bad input, under the name of its option."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, ArgumentError, MisconfigurationException) as error:
        raise InputError(f"{option}: {condense(error)}") from error


class Config:
    """The ``options`` that ``args`` gave to ``command``. ``name`` is the config file's stem."""

    def __init__(
        self, parser: LightningArgumentParser, options: Namespace, command: str, args: list[str], name: str
    ) -> None:
        if not options.get("data"):
            raise InputError("The config has no data. Add, for example, data: {class_path: USPSDataModule}.")
        self.options = options
        self.command = command
        self.args = args
        self.name = name
        self._parser = parser
        defaults = parser.get_defaults(skip_validation=True).trainer
        self._trainer = {
            key: options.trainer[key] for key in vars(defaults) if options.trainer[key] != defaults[key]
        }
        self._stages = {stage: self._parse_stage(stage) for stage in TRAINED_STAGES}

    def resolved(self) -> dict[str, Any]:
        """Return every option that shapes the results, in plain types. It is a valid config again."""
        settings: dict[str, Any] = yaml.safe_load(self._parser.dump(self.options, skip_unset=False))
        return {key: value for key, value in settings.items() if key not in ("output", "resume", "ckpt_path")}

    def build(self, section: str) -> Any:
        """Return a new object for ``model``, ``source``, ``data``, ``search`` or ``search_options``."""
        return self._instantiate(section, self.options[section])

    def _instantiate(self, section: str, options: Namespace) -> Any:
        with blame(section):
            return self._parser.instantiate(Namespace({section: options})).get(section)  # type: ignore[no-untyped-call]

    def trainer_options(self) -> dict[str, Any]:
        """Return the Trainer options that the user set, and ``patience``, with new callbacks and loggers."""
        patience = {} if self.options.patience is None else {"patience": self.options.patience}
        return self._build_trainer(self._trainer) | patience

    def stage_options(self, stage: str) -> dict[str, Any]:
        """Return the same for what the user set for ``stage`` alone."""
        options = dict(self._stages.get(stage, {}))
        patience = {"patience": options.pop("patience")} if "patience" in options else {}
        return self._build_trainer(options) | patience

    def take_logger(self, class_name: str) -> dict[str, Any] | None:
        """Remove a logger from those that each Trainer gets, and return its arguments."""
        given = self._trainer.get("logger")
        loggers = given if isinstance(given, list) else [given]
        for logger in loggers:
            if isinstance(logger, Namespace) and logger.class_path.endswith(f".{class_name}"):
                self._trainer["logger"] = [other for other in loggers if other is not logger] or None
                spec = logger.as_dict()
                return {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}
        return None

    def _build_trainer(self, options: dict[str, Any]) -> dict[str, Any]:
        built = self._instantiate("trainer", Namespace(options))  # type: ignore[no-untyped-call]
        return {key: built[key] for key in options if built[key] is not None}

    def _parse_stage(self, stage: str) -> dict[str, Any]:
        given = dict(self.options.stages[stage] or {})
        patience = given.pop("patience", None)
        if patience is not None and not (isinstance(patience, int) and patience > 0):
            raise InputError(f"stages.{stage}.patience must be a whole number above 0, not {patience!r}.")
        for key in sorted(given.keys() & {"accelerator", "devices", "num_nodes"}):
            raise InputError(
                f"All stages run on the same devices. Move stages.{stage}.{key} to trainer.{key}."
            )
        if given:
            with blame(f"stages.{stage}"):
                parsed = self._parser.parse_object({"trainer": given}, self.options.clone()).trainer
            given = {key: parsed[key] for key in given}
        return given if patience is None else {**given, "patience": patience}
