"""One DataModule per data set, their splits and their file readers.

Names are imported on first use, so that one domain's files do not load another's libraries.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "ArrayDataModule": "image_arrays",
    "CIFAR10DataModule": "public_images",
    "FontDigitsDataModule": "digits",
    "HandwrittenDigitsDataModule": "digits",
    "HealthDataModule": "health",
    "ImageDataModule": "images",
    "ImageFolderDataModule": "image_folder",
    "MNISTDataModule": "public_images",
    "NetlistDataModule": "netlist",
    "STL10DataModule": "public_images",
    "USPSDataModule": "public_images",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
