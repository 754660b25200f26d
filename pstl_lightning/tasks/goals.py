"""What a model's options say about its task, before the data or some weights say which task it is."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from pstl_lightning.errors import InputError
from pstl_lightning.tasks.multiclass import metrics as multiclass
from pstl_lightning.tasks.multiclass.task import Multiclass
from pstl_lightning.tasks.multilabel import metrics as multilabel
from pstl_lightning.tasks.multilabel.task import Multilabel
from pstl_lightning.tasks.regression.standardised import StandardisedRegression
from pstl_lightning.tasks.task import Kind, Task

ClassifierMetric = Literal[
    "accuracy", "f1", "auroc", "balanced_accuracy", "micro_f1", "average_precision", "exact_match"
]
RegressorMetric = Literal["mae", "rmse", "r2", "pearson", "spearman"]

_METRICS: dict[Kind, tuple[str, ...]] = {
    "multiclass": tuple(multiclass.METRICS),
    "multilabel": tuple(multilabel.METRICS),
    "regression": get_args(RegressorMetric),
}
"""The first of each is its default."""
_HOLDS = {
    "multiclass": "one class a sample",
    "multilabel": "several labels a sample",
    "regression": "numbers",
}


@dataclass(frozen=True)
class Goal:
    """The default ``metric`` of the first of ``kinds`` stands for each task's own default, as None does."""

    metric: str | None = None
    class_weights: str | None = None
    kinds: ClassVar[tuple[Kind, ...]]

    def __post_init__(self) -> None:
        known = dict.fromkeys(metric for kind in self.kinds for metric in _METRICS[kind])
        if self.metric is not None and self.metric not in known:
            raise InputError(f"metric: choose from {', '.join(known)}, not {self.metric!r}.")
        if self.class_weights not in (None, "balanced"):
            raise InputError(f"class_weights: give balanced or leave it out, not {self.class_weights!r}.")

    @property
    def usual_kind(self) -> Kind:
        """The task on data that does not say what its targets are."""
        return next(kind for kind in self.kinds if self.allows(kind))

    def allows(self, kind: Kind) -> bool:
        return kind in self.kinds and self.metric in (None, _METRICS[self.kinds[0]][0], *_METRICS[kind])

    def require(self, kind: Kind) -> None:
        """Refuse to learn from data of this kind, unless the model and its metric suit it."""
        if kind not in self.kinds:
            model = "a regressor" if kind == "regression" else "a classifier"
            raise InputError(f"The data has {_HOLDS[kind]}. Give {model} as the model.")
        if not self.allows(kind):
            raise InputError(
                f"metric: the data has {_HOLDS[kind]}, so choose from {', '.join(_METRICS[kind])}, "
                f"not {self.metric!r}."
            )

    def task(self, kind: Kind, noun: str) -> Task:
        """Return a task of any kind, since the weights to start from may have learnt another."""
        if kind not in _METRICS:
            raise InputError(
                f"The weights are for the task {kind!r}, which is unknown. Upgrade pstl_lightning."
            )
        metric = self.metric if self.metric in _METRICS[kind] else _METRICS[kind][0]
        if kind == "regression":
            return StandardisedRegression(metric, noun)
        return (Multiclass if kind == "multiclass" else Multilabel)(metric, self.class_weights, noun)


class Classifying(Goal):
    """One class a sample or several labels, whichever the data has."""

    kinds = ("multiclass", "multilabel")


class Regressing(Goal):
    """One or more numbers a sample."""

    kinds = ("regression",)
