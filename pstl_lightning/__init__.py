"""Parameter Search Transfer Learning for PyTorch Lightning.

Names are imported on first use, so that a command that needs no torch does not load it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pstl_lightning import datamodules, modules
from pstl_lightning.errors import InputError

if TYPE_CHECKING:
    from pstl_lightning.callbacks.parameter_search import ParameterSearch
    from pstl_lightning.loop import SearchLoop
    from pstl_lightning.search import Greedy, Strategy, Subspace

_HOMES = {
    "ParameterSearch": "callbacks.parameter_search",
    "SearchLoop": "loop",
    **dict.fromkeys(["Greedy", "Strategy", "Subspace"], "search"),
    **dict.fromkeys(modules.__all__, "modules"),
    **dict.fromkeys(datamodules.__all__, "datamodules"),
}
__all__ = ["Greedy", "InputError", "ParameterSearch", "SearchLoop", "Strategy", "Subspace"]
__all__ += [*modules.__all__, *datamodules.__all__]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
