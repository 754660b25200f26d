"""What the commands print: a line per stage, and none of Lightning's chatter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.warnings import PossibleUserWarning

# Stages skip validation or freeze layers on purpose, and the last one is Lightning's own to mend.
_EXPECTED_WARNINGS = (
    "You passed in a `val_dataloader` but have no `validation_step`",
    "Checkpoint directory .* exists and is not empty",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


@rank_zero_only
def say(text: str) -> None:
    """Print ``text`` once, however many ranks run."""
    print(text, flush=True)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and banners, which it would repeat at every stage. Its warnings still show."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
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
