"""A stored config spells a class as its user did, which may be by a module that has moved since."""

from typing import Any

_MOVED = {
    "pstl_lightning.modules.image_classifier.ImageClassifier": "pstl_lightning.ImageClassifier",
    "pstl_lightning.modules.image_classifier.module.ImageClassifier": "pstl_lightning.ImageClassifier",
}


def with_current_paths(value: Any) -> Any:
    """Return a config, or one of its values, with today's path for each class that has moved."""
    if isinstance(value, dict):
        return {key: with_current_paths(part) for key, part in value.items()}
    return _MOVED.get(value, value) if isinstance(value, str) else value
