"""One LightningModule per domain."""

from pstl_lightning.lazy import lazy_exports

_HOMES = {
    "ImageClassifier": "images.classifier",
    "ImageRegressor": "images.regressor",
    "MacroPlacer": "macro_placer",
    "OutcomeRegressor": "outcome_regressor",
    "TextClassifier": "texts.classifier",
    "TextRegressor": "texts.regressor",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
