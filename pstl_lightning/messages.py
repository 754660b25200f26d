"""Telling the user what is going on: log lines that show without set-up, and the time left in long steps."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm  # type: ignore[import-untyped]

Item = TypeVar("Item")

_BAR_AFTER, _FIRST_LINE_AFTER, _BETWEEN_LINES = 2.0, 5.0, 20.0
"""Seconds."""


class _LastResort(logging.Handler):
    """Prints this package's lines unless the program has set logging up."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(_package.handlers) == 1 and not logging.getLogger().handlers:
            tqdm.write(record.getMessage(), sys.stderr)


_package = logging.getLogger("pstl_lightning")
_package.addHandler(_LastResort())
_package.setLevel(_package.level or logging.INFO)
log = logging.getLogger(__name__)


def tracked(items: Iterable[Item], what: str, total: int | None = None, shown: bool = True) -> Iterator[Item]:
    """Yield ``items``. If that takes a while, show a bar on a terminal, or else log a line at times."""
    if not shown or not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, what, total, leave=False, delay=_BAR_AFTER)
    else:
        total = total or (len(items) if hasattr(items, "__len__") else None)  # type: ignore[arg-type]
        due, started = time.monotonic() + _FIRST_LINE_AFTER, 0.0
        for done, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if done == 1:  # The first often compiles or prepares, and so tells nothing of the rest.
                started = now
            elif now >= due and done != total:
                due, each = now + _BETWEEN_LINES, (now - started) / (done - 1)
                left = f" of {total}, about {each * (total - done):.0f} s left" if total else ""
                log.info("%s: %d%s", what, done, left)
