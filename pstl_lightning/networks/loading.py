"""Take weights from a file: match their names, whatever wrapped them when saved, and check their values."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import TypeVar

import torch
from torch import Tensor, nn

from pstl_lightning.errors import InputError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

CLASS_HINT = "class_hint"
"""Metadata: a JSON object whose keys are the class names that lay beside the weights."""
USUAL_PREFIXES = ("model.", "network.", "net.", "backbone.")
_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|module|_checkpoint_wrapped_module)\.")
_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")
_TRAINING_ONLY = re.compile(r"[^.]*(criterion|loss|metric|class_weight|pos_weight|n_averaged)")


def match_names(weights: Mapping[str, Value], own: Collection[str]) -> dict[str, Value]:
    """Rename ``weights`` to the names in ``own``, and leave out what lay beside the network, such as a loss.

    Inside the network, a name that matches nothing stays, for a strict load to refuse.

    Example::

        match_names({"model._orig_mod.fc.bias": bias, "criterion.weight": counts}, ["fc.bias"])
    """
    if weights.keys() == set(own):
        return dict(weights)
    given, wanted = ({_plain(name): name for name in names} for names in (weights, own))
    if (len(given), len(wanted)) != (len(weights), len(own)):
        return dict(weights)
    levels = zip(*(name.split(".")[:-1] for name in wanted), strict=False)
    ours = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    theirs = _prefix(given, {name.removeprefix(ours) for name in wanted}, ours)
    matched, beside = {}, []
    for plain, name in given.items():
        renamed = ours + plain.removeprefix(theirs) if plain.startswith(theirs) else plain
        if renamed in wanted and plain.startswith(theirs):
            matched[wanted[renamed]] = weights[name]
        elif _TRAINING_ONLY.match(plain) or (theirs != ours and not plain.startswith(theirs)):
            beside.append(name)
        else:
            matched[renamed] = weights[name]
    if beside:
        more = f" and {len(beside) - 1} more tensors" if len(beside) > 1 else ""
        log.warning(f"The weights hold {beside[0]}{more} beside the network: left out.")
    return matched


def non_finite(module: nn.Module, buffers: bool = False) -> list[str]:
    """Return the weights and running statistics that hold NaN or infinity, and if asked the other buffers.

    Those may be masks, whose minus infinity is sound.
    """
    learnt: dict[str, Tensor] = dict(module.named_parameters())
    learnt |= {name: it for name, it in module.named_buffers() if "running_" in name}
    return [
        name
        for name, it in (dict(module.named_buffers()) | learnt if buffers else learnt).items()
        if not nn.parameter.is_lazy(it)
        and it.is_floating_point()
        and it.layout == torch.strided
        and not it.sum().isfinite()  # Far quicker, and enough unless it overflows.
        and not (it.isfinite() if name in learnt else it < torch.inf).all()
    ]


def require_finite(
    module: nn.Module,
    whose: str = "The weights",
    remedy: str = "Use a file from a sound run.",
    buffers_but: Collection[str] | None = None,
) -> None:
    """Refuse NaN or infinity in what the module has learnt. With ``buffers_but``, in any other buffer too."""
    found = non_finite(module, buffers=buffers_but is not None)
    if broken := [name for name in found if name not in (buffers_but or ())]:
        raise InputError(f"{whose} hold NaN or infinity in {broken[0]}. {remedy}")


def _plain(name: str) -> str:
    """Undo torch.compile, DataParallel and the spelling of torchvision's published DenseNets."""
    return _DENSE_LAYER.sub(r"\1\2", _WRAPPER.sub("", name))


def _prefix(given: Collection[str], inner: set[str], ours: str) -> str:
    """Return the prefix under which ``given`` holds most of the names in ``inner``."""
    votes = Counter(
        name[:at]
        for name in given
        for at in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[at:] in inner
    )
    most = max(votes.values(), default=0)
    if 2 * most <= len(inner):
        return ours
    best = [prefix for prefix, count in votes.items() if count == most]
    usual = [prefix for prefix in (ours, "", *USUAL_PREFIXES) if prefix in best]
    if len(best) > 1 and not usual:
        raise InputError(
            f"The weights hold the network more than once, under {best[0]} and {best[1]} "
            "Save the state_dict of the one that you want."
        )
    return (usual or best)[0]
