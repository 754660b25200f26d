"""One DataModule per data set, their splits and their file readers."""

from pstl_lightning.lazy import lazy_exports

_HOMES = {
    "ArrayDataModule": "images.arrays",
    "CIFAR10DataModule": "images.public",
    "FontDigitsDataModule": "images.digits",
    "GeneratedNetlistDataModule": "netlist",
    "HandwrittenDigitsDataModule": "images.digits",
    "HealthDataModule": "health",
    "ImageDataModule": "images.datamodule",
    "ImageFolderDataModule": "images.folder",
    "MNISTDataModule": "images.public",
    "NetlistDataModule": "netlist",
    "STL10DataModule": "images.public",
    "SimulatedCohortDataModule": "health.simulated",
    "TextDataModule": "texts.datamodule",
    "USPSDataModule": "images.public",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
