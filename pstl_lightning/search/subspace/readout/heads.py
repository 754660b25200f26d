"""Finding a head that can be solved for."""

from torch import nn

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps import TAP_PARAMETERS, is_tap, taps_of
from pstl_lightning.search.head import Head
from pstl_lightning.search.parameters import layer_names
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.subspace.layer_selection import Selection, too_many

_MOST_OUTPUTS = 1024
"""Finding the targets costs the square of the outputs."""


def tapped_head(problem: Problem) -> Head | None:
    """Return the head of the network whose taps are among the searched parameters."""
    found = {
        prefix: taps
        for name, module in problem.network.named_modules()
        if (taps := taps_of(module))
        and (prefix := f"{name}." if name else "") + TAP_PARAMETERS[0] in problem.parameters
    }
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"Several networks have taps. Choose one, as in parameters={next(iter(found)) + 'tap_*'!r}."
        )
    ((prefix, taps),) = found.items()
    if missing := [name for name in TAP_PARAMETERS if prefix + name not in problem.parameters]:
        raise InputError(f"parameters leaves out {prefix}{missing[0]}. Match all of {prefix}tap_*.")
    names = {id(tensor): name for name, tensor in problem.parameters.items() if not is_tap(name)}
    weight, bias = (names.get(id(getattr(taps.head, name, None))) for name in ("weight", "bias"))
    if problem.exhaustive and set(layers := layer_names(problem.parameters)) - {weight, bias}:
        raise too_many(layers)
    tied = (
        sum(
            tensor is taps.head.weight
            for _, tensor in problem.network.named_parameters(remove_duplicate=False)
        )
        > 1
    )
    # Otherwise the taps stand in for the head, which keeps its weights.
    if type(taps.head).forward is not nn.Linear.forward or tied or weight in problem.parameters.masks:
        weight = bias = None
    return Head(taps.head, taps.head.out_features, weight, bias if weight else None, taps, prefix)


def own_head(problem: Problem, selection: Selection) -> Head | None:
    """Return the output layer, if it is an ordinary linear one with a row per sample and moves alone."""
    last = selection.moving[-1]
    if (
        len(selection.moving) > 1
        or not isinstance(last.module, nn.Linear)
        or last.weight in problem.parameters.masks
    ):
        return None
    if len(last.output_shape) != 2 or last.output_shape[1] > _MOST_OUTPUTS:
        return None
    # A bias that cannot move would be scaled with the rest.
    if (last.bias is None and last.module.bias is not None) or (
        selection.objection and not selection.traceable
    ):
        return None
    return Head(last.module, last.output_shape[1], last.weight, last.bias)
