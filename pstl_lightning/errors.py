"""The error that users can mend themselves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the CLI prints it with no traceback."""


@contextmanager
def enough_memory(subject: object) -> Iterator[None]:
    """Report running out of memory on ``subject`` as that, before a wider handler calls it damage."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # torch and Pillow say it only in words.
        if isinstance(error, MemoryError) or re.search(
            r"(?i)allocate memory|(out of|enough) memory|bad_alloc", str(error)
        ):
            raise InputError(
                f"There is not enough memory for {subject}. Close other programs, or use a larger machine."
            ) from error
        raise
