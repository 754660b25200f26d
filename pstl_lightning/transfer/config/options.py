"""What a run is asked to do, whether by a command line or by a call."""

import math
import re
from abc import ABC, abstractmethod
from argparse import ArgumentError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jsonargparse import Namespace

from pstl_lightning.errors import InputError, is_out_of_memory
from pstl_lightning.packages import MISCONFIGURED

NOT_STORED = ("output", "resume", "ckpt_path", "jobs")
"""Options that say where and how a command runs, and not what it finds."""
_UNION_LINES = ("Does not validate", "Subtypes:", "Errors:", "Given value", "Expected a <class 'NoneType'>")
_OTHER_KIND = re.compile(r"Import path \S* ?does not correspond to a subclass of (\w+)")
_NO_CAUSE = re.compile(r'Parser key "[^"]*":|Expected a path but .*')
_PLAINER = (
    (r"Problem with given class_path '[^']*': ", ""),
    (r'Parser key "([^"]*)": Parser key "', r'Parser key "\1.'),
    (r'Parser key ("[^"]*")', r"\1"),
    (r"Expected a path but .*? either not accessible or invalid (?=No module|Problem)", ""),
    (r"a <class '([^']*)'>", r"\1"),
    (r"(Expected \w+) Expected", r"\1 or"),
    (r"a typing.Literal\[(.*?)\]", r"one of \1"),
)


def condense(error: Exception) -> str:
    """Return a message of the parser's on one line, without its list of every type that it tried."""
    lines = dict.fromkeys(line.strip().removeprefix("- ") for line in str(error).splitlines())
    # It tries a class as each Lightning package's, and reports that one of them is the wrong package.
    causes = [line for line in lines if line and not line.startswith(_UNION_LINES)]
    message = " ".join(line for line in causes if not _OTHER_KIND.fullmatch(line))
    has_cause = any(not (_OTHER_KIND.fullmatch(line) or _NO_CAUSE.fullmatch(line)) for line in causes)
    if not has_cause and (wanted := _OTHER_KIND.search(str(error))):
        message = f"{''.join(line for line in causes if line.startswith('Parser key'))} Give a {wanted[1]}."
    for pattern, plainer in _PLAINER:
        message = re.sub(pattern, plainer, message)
    return message.strip()


@contextmanager
def blame(option: str) -> Iterator[None]:
    """Report a value that a constructor refuses as bad input, under the name of its option."""
    refusals: tuple[type[Exception], ...] = (ValueError, TypeError, ArgumentError, *MISCONFIGURED)
    try:
        yield
    except InputError:
        raise
    except refusals as error:
        if error.__cause__ and is_out_of_memory(error.__cause__):  # jsonargparse wraps a constructor's error.
            raise error.__cause__ from None
        raise InputError(f"{option}: {condense(error)}") from error


def check_stage(stage: str, given: Mapping[str, Any]) -> None:
    """Refuse what the options of one stage cannot hold."""
    patience = given.get("patience")
    if patience is not None and not (isinstance(patience, int) and patience > 0):
        raise InputError(f"stages.{stage}.patience must be a whole number above 0, not {patience!r}.")
    for key in sorted(given.keys() & {"accelerator", "devices", "num_nodes"}):
        raise InputError(f"All stages share their devices. Move stages.{stage}.{key} to trainer.{key}.")


class Config(ABC):
    """The ``options`` of a ``command``, whose Trainers come from the Lightning ``package`` of its module.

    The stages get every object from ``build``. ``name`` begins the name of a new run folder.
    """

    model_class: type[Any]
    args: list[str] | None = None
    """The command line, if there was one."""
    implied: Mapping[str, str] = {}
    """Where no config was given, the sections that come from a shipped one, by their class's name."""
    wandb: dict[str, Any] | None = None
    """The arguments of the config's ``WandbLogger``, if it has one."""
    module_is_source = False
    """Whether any module's own weights serve when there is no source, and not only a ``pretrained`` one's."""

    def __init__(self, options: Namespace, command: str, name: str, package: Any) -> None:
        if not 0 <= options.seed_everything < 2**31:
            raise InputError(f"--seed_everything must be from 0 to {2**31 - 1}.")
        factors = options.rate_factors
        if factors is not None and not (factors and all(0 < factor < math.inf for factor in factors)):
            raise InputError(f"rate_factors takes positive numbers, such as [0.3, 1, 3], not {factors}.")
        self.options, self.command, self.name, self.package = options, command, name, package

    @abstractmethod
    def resolved(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return every option that shapes the results, in plain types.

        Given a ``stored`` config, return that one's instead, with today's defaults for what it lacks.
        """

    @abstractmethod
    def build(self, section: str) -> Any:
        """Return a new ``model``, ``data``, ``source`` or ``search``."""

    @abstractmethod
    def search_options(self) -> dict[str, Any]:
        """Return the arguments of ``ParameterSearch``, but for its strategy and seed."""

    @abstractmethod
    def trainer_options(self, stage: str | None = None) -> dict[str, Any]:
        """Return the user's Trainer options and ``patience``, for all stages or for ``stage`` alone.

        Callbacks and loggers are new each time.
        """
