"""Failures that are the input's fault, told in a few lines."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pstl_lightning.errors import InputError, cause_of, is_out_of_memory
from pstl_lightning.packages import MISCONFIGURED, PACKAGES


@contextmanager
def lightning_refusals() -> Iterator[None]:
    """Report as bad input what Lightning itself refuses only once it runs, such as an unknown monitor."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        raised_in = str(frame.f_globals.get("__name__"))
        own = raised_in.startswith(tuple(f"{package.__name__}." for package in PACKAGES))
        if own and type(error) in (ValueError, RuntimeError, *MISCONFIGURED) and not is_out_of_memory(error):
            raise InputError(f"trainer: {cause_of(error)}") from error
        raise


@contextmanager
def first_meeting(module: object, data: object) -> Iterator[None]:
    """Report a failure on the first batch as a module and data that do not go together."""
    try:
        yield
    except Exception as error:  # Users' code can fail on a strange batch in any way.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        last = next((frame for frame in reversed(frames) if "-packages" not in frame.filename), frames[-1])
        raise InputError(
            f"{type(module).__name__} fails on the data of {type(data).__name__}, with "
            f"{type(error).__name__}: {cause_of(error)} ({last.filename}, line {last.lineno}). "
            "Check that the model and the data go together."
        ) from error
