"""The config of a command line, from which jsonargparse builds each object."""

import pkgutil
from typing import Any

import yaml
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.options import NOT_STORED, Config, blame, check_stage
from pstl_lightning.transfer.methods import TRAINED_STAGES


class ParsedConfig(Config):
    """The ``options`` that ``args`` gave to ``command``. ``name`` is the config file's stem."""

    def __init__(
        self,
        parser: LightningArgumentParser,
        options: Namespace,
        command: str,
        args: list[str],
        name: str,
        package: Any,
    ) -> None:
        if not options.get("data"):
            raise InputError("The config has no data. Add data: {class_path: ...}, or give --data.")
        super().__init__(options, command, name, package)
        self.model_class = pkgutil.resolve_name(options.model.class_path)
        self.args, self._parser = args, parser
        defaults = parser.get_defaults(skip_validation=True).trainer
        self._trainer = {key: value for key, value in vars(options.trainer).items() if value != defaults[key]}
        self._stages = {stage: self._parse_stage(stage) for stage in TRAINED_STAGES}
        self.wandb = self._take_wandb()

    def resolved(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """It is a valid config again."""
        with blame("the run's config.yaml"):
            options = self.options if stored is None else self._parser.parse_object(stored)
        settings: dict[str, Any] = yaml.safe_load(self._parser.dump(options, skip_unset=False))
        return {key: value for key, value in settings.items() if key not in NOT_STORED}

    def build(self, section: str, options: Namespace | None = None) -> Any:
        options = self.options[section] if options is None else options
        with blame(section):
            return self._parser.instantiate(Namespace({section: options})).get(section)

    def search_options(self) -> dict[str, Any]:
        return dict(vars(self.build("search_options")))

    def trainer_options(self, stage: str | None = None) -> dict[str, Any]:
        options = dict(self._trainer if stage is None else self._stages.get(stage, {}))
        patience = options.pop("patience", self.options.patience if stage is None else None)
        built = self.build("trainer", Namespace(options))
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
        check_stage(stage, given)
        patience = given.pop("patience", None)
        if given:
            with blame(f"stages.{stage}"):
                parsed = self._parser.parse_object({"trainer": given}, self.options.clone()).trainer
            given = {key: parsed[key] for key in given}
        return {**given, "patience": patience}
