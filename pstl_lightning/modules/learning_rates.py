"""The learning rates that a module takes from its user."""

import math
from collections.abc import Sequence

from pstl_lightning.errors import InputError


def check_rates(
    rates: list[float] | None, rate: float | None, default: Sequence[float]
) -> tuple[Sequence[float], float]:
    """Return ``learning_rates`` and ``learning_rate``, which is by default the middle one of those."""
    given = [*(rates or []), *([] if rate is None else [rate])]
    if rates == [] or not all(0 < value < math.inf for value in given):
        raise InputError(f"learning_rate and learning_rates take positive numbers, not {given}.")
    tried = tuple(rates or given or default)
    return tried, rate or sorted(tried)[len(tried) // 2]
