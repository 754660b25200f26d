"""A parsed config, from which each stage builds objects of its own."""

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

_UNION_LINES = ("Does not validate", "Subtypes:", "Errors:", "Given value", "Expected a <class 'NoneType'>")


def condense(error: Exception) -> str:
    """Return a message of the parser's on one line, without its list of every type that it tried."""
    lines = [line.strip().removeprefix("- ") for line in str(error).splitlines()]
    return " ".join(line for line in lines if line and not line.startswith(_UNION_LINES))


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
    """The ``options`` that ``args`` gave to ``command``. ``name`` is the config file's stem.

    The stages get every object from ``build``. ``wandb`` holds the arguments of the config's ``WandbLogger``,
    if it has one.
    """

    def __init__(
        self, parser: LightningArgumentParser, options: Namespace, command: str, args: list[str], name: str
    ) -> None:
        if not options.get("data"):
            raise InputError("The config has no data. Add, for example, data: {class_path: USPSDataModule}.")
        self.options, self.command, self.args, self.name, self._parser = options, command, args, name, parser
        defaults = parser.get_defaults(skip_validation=True).trainer
        self._trainer = {key: value for key, value in vars(options.trainer).items() if value != defaults[key]}
        self._stages = {stage: self._parse_stage(stage) for stage in TRAINED_STAGES}
        self.wandb = self._take_wandb()

    def resolved(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return every option that shapes the results, in plain types. It is a valid config again.

        Given a ``stored`` config, return that one's instead, with today's defaults for what it lacks.
        """
        with blame("the run's config.yaml"):
            options = self.options if stored is None else self._parser.parse_object(stored)
        settings: dict[str, Any] = yaml.safe_load(self._parser.dump(options, skip_unset=False))
        return {key: value for key, value in settings.items() if key not in ("output", "resume", "ckpt_path")}

    def build(self, section: str, options: Namespace | None = None) -> Any:
        """Return a new object for a section such as ``model`` or ``data``, from its options or from these."""
        options = self.options[section] if options is None else options
        with blame(section):
            return self._parser.instantiate(Namespace({section: options})).get(section)  # type: ignore[no-untyped-call]

    def trainer_options(self, stage: str | None = None) -> dict[str, Any]:
        """Return the user's Trainer options and ``patience``, for all stages or for ``stage`` alone.

        Callbacks and loggers are new each time.
        """
        options = dict(self._trainer if stage is None else self._stages.get(stage, {}))
        patience = options.pop("patience", self.options.patience if stage is None else None)
        built = self.build("trainer", Namespace(options))  # type: ignore[no-untyped-call]
        given = {key: built[key] for key in options} | {"patience": patience}
        return {key: value for key, value in given.items() if value is not None}

    def _take_wandb(self) -> dict[str, Any] | None:
        """Set that logger aside: ``Tracker`` builds one for each stage, on the run of its method and seed."""
        given = self._trainer.get("logger")
        loggers = given if isinstance(given, list) else [given]
        for logger in loggers:
            if isinstance(logger, Namespace) and logger.class_path.endswith(".WandbLogger"):
                self._trainer["logger"] = [other for other in loggers if other is not logger] or None
                spec = logger.as_dict()
                return {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}
        return None

    def _parse_stage(self, stage: str) -> dict[str, Any]:
        given = dict(self.options.stages[stage] or {})
        patience = given.pop("patience", None)
        if patience is not None and not (isinstance(patience, int) and patience > 0):
            raise InputError(f"stages.{stage}.patience must be a whole number above 0, not {patience!r}.")
        for key in sorted(given.keys() & {"accelerator", "devices", "num_nodes"}):
            raise InputError(f"All stages share their devices. Move stages.{stage}.{key} to trainer.{key}.")
        if given:
            with blame(f"stages.{stage}"):
                parsed = self._parser.parse_object({"trainer": given}, self.options.clone()).trainer
            given = {key: parsed[key] for key in given}
        return {**given, "patience": patience}
