"""What the commands print: a line per stage, and none of Lightning's chatter."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from pytorch_lightning.utilities import rank_zero_only
from tqdm import tqdm  # type: ignore[import-untyped]

from pstl_lightning import messages
from pstl_lightning.packages import PACKAGES

# Stages skip validation or freeze layers on purpose, and the last one is Lightning's own to mend.
_EXPECTED_WARNINGS = (
    "You passed in a `val_dataloader` but have no `validation_step`",
    "Checkpoint directory .* exists and is not empty",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


@rank_zero_only
def say(text: str, file: TextIO | None = None) -> None:
    """Print ``text`` once, however many ranks run, above any bar."""
    with tqdm.external_write_mode():
        print(text, file=file, flush=True)


class _Notes(logging.Handler):
    """Print each message once, though every seed reads the same files."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.name == messages.log.name:  # The time left.
            say(text, sys.stderr)
        elif text not in self._said:
            self._said.add(text)
            say(f"note: {text}", sys.stderr)


@contextmanager
def console() -> Iterator[None]:
    """Print what this package logs, and hide the tips and banners that Lightning repeats at every stage."""
    ours, notes = logging.getLogger("pstl_lightning"), _Notes()
    # Once the lightning package is imported too, both packages log under its names.
    names = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
    with warnings.catch_warnings(), ExitStack() as undo:
        for package in PACKAGES:
            warnings.filterwarnings("ignore", category=package.utilities.warnings.PossibleUserWarning)
        warnings.filterwarnings("ignore", message="|".join(_EXPECTED_WARNINGS))
        for logger in (ours, *map(logging.getLogger, names)):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO if logger is ours else logging.WARNING)
        ours.addHandler(notes)
        undo.callback(ours.removeHandler, notes)
        yield
