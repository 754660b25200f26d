"""Each method's stages, and the rows that a command runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from pstl_lightning.contracts import module_hooks
from pstl_lightning.errors import InputError

METHODS = {
    "scratch": ("target",),
    "zero_shot": ("source",),
    "finetune": ("source", "target"),
    "linear_probe": ("source", "probe"),
    "lp_ft": ("source", "probe", "target"),
    "search": ("source", "search"),
    "pstl": ("source", "search", "target"),
}
TRAINED_STAGES = ("source", "search", "target")
"""The stages that take Trainer options of their own."""


@dataclass(frozen=True)
class Row:
    """A method or one of the module's baselines, with the strategy's name if it searches."""

    method: str
    strategy: str | None = None

    @property
    def stages(self) -> tuple[str, ...]:
        return METHODS.get(self.method, ())

    @property
    def label(self) -> str:
        return f"{self.method} ({self.strategy})" if self.strategy else self.method

    @property
    def folder(self) -> str:
        return f"{self.method}-{self.strategy}" if self.strategy else self.method

    def owner(self, stage: str) -> "Row":
        """Return the row that ends with ``stage``. Rows that begin alike share its work."""
        stages = self.stages[: self.stages.index(stage) + 1]
        method = next(name for name, own in METHODS.items() if own == stages)
        return Row(method, self.strategy if "search" in stages else None)


def plan_rows(module: object, methods: Sequence[str] | None, strategies: Sequence[str]) -> list[Row]:
    """Return a row per method, or per method and strategy. None asks for all that ``module`` offers."""
    hooks = module_hooks(module)
    offered = [*(name for name in METHODS if name not in hooks.unsuited_methods), *hooks.baselines]
    remedy = f"Choose from {', '.join(offered)}."
    if methods is not None and not methods:
        raise InputError(f"--methods is empty. {remedy}")
    rows = []
    for method in dict.fromkeys(methods or offered):
        if method not in offered:
            raise InputError(f"{type(module).__name__} has no method {method!r}. {remedy}")
        searches = "search" in Row(method).stages
        rows += [Row(method, name) for name in strategies] if searches else [Row(method)]
    return rows
