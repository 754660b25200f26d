"""Parameter Search Transfer Learning for PyTorch Lightning."""

from typing import TYPE_CHECKING

from pstl_lightning import datamodules, modules
from pstl_lightning.errors import InputError
from pstl_lightning.lazy import lazy_exports

if TYPE_CHECKING:
    from pstl_lightning.callbacks.parameter_search import ParameterSearch
    from pstl_lightning.contracts import Exportable, TransferDataModule, TransferModule
    from pstl_lightning.loop import SearchLoop
    from pstl_lightning.networks.taps import add_taps
    from pstl_lightning.search import DatasetMetric, Greedy, Readout, Strategy, Subspace
    from pstl_lightning.transfer.call import compare

_HOMES = {
    "ParameterSearch": "callbacks.parameter_search",
    "SearchLoop": "loop",
    "add_taps": "networks.taps",
    "compare": "transfer.call",
    **dict.fromkeys(["Exportable", "TransferDataModule", "TransferModule"], "contracts"),
    **dict.fromkeys(["DatasetMetric", "Greedy", "Readout", "Strategy", "Subspace"], "search"),
    **dict.fromkeys(modules.__all__, "modules"),
    **dict.fromkeys(datamodules.__all__, "datamodules"),
}
__all__ = ["Greedy", "InputError", "ParameterSearch", "Readout", "SearchLoop", "Strategy", "Subspace"]
__all__ += ["DatasetMetric", "Exportable", "TransferDataModule", "TransferModule", "add_taps", "compare"]
__all__ += [*modules.__all__, *datamodules.__all__]
__getattr__ = lazy_exports(__name__, _HOMES)
