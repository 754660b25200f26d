"""One DataModule per data set, their splits and their file readers."""

from pstl_lightning.lazy import lazy_exports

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
__getattr__ = lazy_exports(__name__, _HOMES)
