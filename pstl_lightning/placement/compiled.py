"""How the inner loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile ``function`` on first use. It may not allocate: callers pass every array in.

    Without allocation Numba need not count references, which would cost more than these loops' arithmetic.
    The cache lies beside the source, or in the user's cache folder if the install is read-only. It notices
    edits to a kernel's own file only, so delete ``__pycache__`` after editing one that other files call.
    """
    options = {
        "error_model": "numpy",
        "nogil": True,
        "_nrt": False,
        "forceinline": True,
        "no_cfunc_wrapper": True,
    }
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No folder is writable.
        return cast(Function, numba.njit(**options)(function))
