"""Cohorts: their files, splits and preparation. The readers import neither torch nor Lightning."""

from pstl_lightning.lazy import lazy_exports

__all__ = ["HealthDataModule"]
__getattr__ = lazy_exports(__name__, {"HealthDataModule": "datamodule"})
