"""Whether a logged value should be high or low: by the metric that computed it, or by words of its name."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from pytorch_lightning import LightningModule
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

MODES = ("max", "min")

_HIGH = re.compile(
    r"[bm]?acc|accuracy|accuracies|f1|(roc|pr)?auc|auroc|auprc|r2|m?iou|precision|recall|rewards?"
    r"|sensitivity|specificity|mcc|kappa|bleu|rouge|psnr|ssim|ndcg"
)
_LOW = re.compile(r"err|errors?|mae|[nr]?mse|mape|costs?|(log)?loss|losses|nll|perplexity|ppl|ece|brier|wer")
_TURNING = re.compile(
    r"neg|negated|negative|minus|inv|inverse|drop|gap|gain|diff|difference|delta|change|decrease|increase"
    r"|reduction|improvement|savings?|saved|free|std|variance"
)
"""Words that make another quantity of the rest, as in ``neg_mse`` and ``accuracy_drop``."""
_ONE_MINUS = re.compile(r"(?<![a-z\d])(?<!top.)1 ?-", re.IGNORECASE)
_ENDS_AS_A_LOSS = re.compile(r"loss|err|error")


def words_of(name: str) -> list[str]:
    """Split a name at its punctuation, capitals and digits: ``val/top5Acc`` is val, top, 5 and acc."""
    parts = re.findall(r"m?IoU|[FfRr][12](?!\d)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return [part.lower() for part in parts]


def direction_by_name(name: str) -> str | None:
    """Return ``max`` or ``min``, or None if no whole word tells, or if the words disagree."""
    words = words_of(re.sub(r"_(epoch|step)$", "", name))  # Lightning adds these.
    if any(map(_TURNING.fullmatch, words)) or _ONE_MINUS.search(name):
        return None
    if len(words) > 1 and _HIGH.fullmatch(words[-2]) and _ENDS_AS_A_LOSS.fullmatch(words[-1]):
        return "min"  # An iou_loss.
    found = [mode for mode, known in (("max", _HIGH), ("min", _LOW)) if any(map(known.fullmatch, words))]
    return found[0] if len(found) == 1 else None


def holds_metrics(module: LightningModule) -> bool:
    """Tell whether any of the module's logged values could state its own direction."""
    return any(isinstance(part, Metric) for part in module.modules())


@contextmanager
def stated_directions(module: LightningModule) -> Iterator[dict[str, str]]:
    """Yield a mode for each name under which the module then logs a torchmetrics metric, or its result."""
    modes: dict[str, str] = {}
    results: list[tuple[Any, Metric]] = []

    def noting_results(metric: Metric, compute: Callable[[], Any]) -> Callable[[], Any]:
        def noted() -> Any:
            result = compute()
            results.extend((leaf, metric) for leaf in tree_leaves(result))
            return result

        return noted

    def noting_log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        metric = next((metric for result, metric in results if result is value), value)
        if isinstance(metric, Metric) and metric.higher_is_better is not None:
            modes[name] = "max" if metric.higher_is_better else "min"
        log(name, value, *args, **kwargs)

    log = module.log
    with ExitStack() as undo:
        undo.enter_context(patch.object(module, "log", noting_log))
        for metric in module.modules():
            if isinstance(metric, Metric):
                undo.enter_context(patch.object(metric, "compute", noting_results(metric, metric.compute)))
        yield modes
