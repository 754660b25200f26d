"""What the commands print: a line per stage, and none of Lightning's chatter."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning.utilities import rank_zero_only

# Stages skip validation or freeze layers on purpose, and the last one is Lightning's own to mend.
_EXPECTED_WARNINGS = (
    "You passed in a `val_dataloader` but have no `validation_step`",
    "Checkpoint directory .* exists and is not empty",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


@rank_zero_only
def say(text: str, file: TextIO | None = None) -> None:
    """Print ``text`` once, however many ranks run."""
    print(text, file=file, flush=True)


class _Notes(logging.Handler):
    """Print each message once, though every seed reads the same files."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text not in self._said:
            self._said.add(text)
            say(f"note: {text}", sys.stderr)


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print what this package logs, such as how many subjects matched."""
    logger, handler = logging.getLogger("pstl_lightning"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and banners, which it would repeat at every stage. Its warnings still show."""
    # Once the lightning package is imported too, both packages log under its names.
    names = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message=message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
