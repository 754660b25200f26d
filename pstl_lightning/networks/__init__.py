"""Plain ``nn.Module`` networks.

Names are imported on first use, so that one domain's files do not load another's libraries.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "CifarNet": "cifarnet",
    "StochasticNet": "stochasticnet",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
