"""The error that users can mend themselves, and the parts that its messages share."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LONGEST_CAUSE, _LONGEST_NAME = 300, 80


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the CLI prints it with no traceback.

    Example::

        raise InputError(f"{path} has no column {name!r}. Name one with label_column.")
    """


def require_at_least(least: float, **options: float | None) -> None:
    """Refuse an option that is given and below ``least``."""
    for name, value in options.items():
        if value is not None and not value >= least:
            raise InputError(f"{name} is {value}. Make it {least} or more.")


def require_between(least: float, most: float, **options: float | None) -> None:
    """Refuse an option that is given and outside this range, which includes its ends."""
    for name, value in options.items():
        if value is not None and not least <= value <= most:
            raise InputError(f"{name} is {value}. Make it from {least} to {most}.")


def cause_of(error: BaseException) -> str:
    """Return another library's error as one short line, for a message of ours."""
    return _cut(" ".join(str(error).split()), _LONGEST_CAUSE) or type(error).__name__


def listed(names: Iterable[str], most: int = 30, quoted: bool = False) -> str:
    """Join the first ``most`` names for a message, and count the rest."""
    names = list(names)
    shown = [_cut(name, _LONGEST_NAME) for name in names[:most]]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(map(repr, shown) if quoted else shown) or "none") + rest


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether ``error`` says so. torch and Pillow say it only in words."""
    in_words = re.search(r"(?i)allocate memory|(out of|enough) memory|bad_alloc", str(error))
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError | OSError) and bool(in_words))


@contextmanager
def enough_memory(subject: object) -> Iterator[None]:
    """Report running out of memory on ``subject`` as that, before a wider handler calls it damage."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(
                f"There is not enough memory for {subject}. Close other programs, or use a larger machine."
            ) from error
        raise
