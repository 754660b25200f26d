"""Health outcomes from surveys and DNA methylation."""

from pstl_lightning.modules.outcome_regressor.module import OutcomeRegressor

__all__ = ["OutcomeRegressor"]
