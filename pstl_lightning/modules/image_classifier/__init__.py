"""Image classification."""

from pstl_lightning.modules.image_classifier.module import ImageClassifier

__all__ = ["ImageClassifier"]
