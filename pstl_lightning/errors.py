"""The error that users can mend themselves."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the CLI prints it with no traceback.

    Example::

        raise InputError(f"{path} has no column {name!r}. Name one with label_column.")
    """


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
