"""Finding the heads that can be solved for."""

from dataclasses import replace

from torch import nn

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps import TAP_PARAMETERS, Taps, taps_of
from pstl_lightning.search.head import Head
from pstl_lightning.search.layers import Layer, too_many
from pstl_lightning.search.parameters import layer_names
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.readout.flow import Flow

MOST_OUTPUTS = 1024
"""Finding the targets costs the square of the outputs."""


def has_taps(problem: Problem) -> bool:
    """Tell whether any network's taps are among the searched parameters."""
    return bool(_searched_taps(problem))


def tapped_heads(problem: Problem) -> list[Head]:
    """Return any other heads, and then that of the network whose taps are searched."""
    (prefix, taps), *more = _searched_taps(problem).items()
    if more:
        raise InputError(f"Several networks have taps. Choose one, as in parameters={prefix + 'tap_*'!r}.")
    if missing := [name for name in TAP_PARAMETERS if prefix + name not in problem.parameters]:
        raise InputError(f"parameters leaves out {prefix}{missing[0]}. Match all of {prefix}tap_*.")
    # Where the head's own weights cannot change, the taps stand in for it.
    own = _as_head(problem, taps.head)
    head = replace(own or Head(taps.head, taps.head.out_features, None, None), taps=taps, prefix=prefix)
    heads = [*_other_heads(problem, head), head]
    solved = {name for head in heads for name in (head.weight, head.bias)}
    if problem.exhaustive and set(layers := layer_names(problem.parameters)) - solved:
        raise too_many(layers)
    return heads


def output_layers(problem: Problem, last: Layer) -> list[Head]:
    """Return any other heads, and then the ``last`` searched layer. Return none if that is no head."""
    head = _as_head(problem, last.module) if last.module else None
    if head is None or head.outputs > MOST_OUTPUTS:
        return []
    return [*_other_heads(problem, head), head]


def name_of(problem: Problem, head: Head) -> str:
    """Return the name of a head's layer."""
    return _name_of(problem, head.layer)


def _name_of(problem: Problem, layer: nn.Module) -> str:
    return next(str(name) for name, own in problem.network.named_modules() if own is layer)


def _searched_taps(problem: Problem) -> dict[str, Taps]:
    """Return them by what precedes the names of their parameters."""
    prefixes = {module: f"{name}." if name else "" for name, module in problem.network.named_modules()}
    return {
        prefix: taps
        for module, prefix in prefixes.items()
        if (taps := taps_of(module)) and prefix + TAP_PARAMETERS[0] in problem.parameters
    }


def _as_head(problem: Problem, layer: nn.Module) -> Head | None:
    """Return a plain linear layer as a head, if all its weights are searched and its own."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        return None
    names = {id(tensor): name for name, tensor in problem.parameters.items()}
    weight = names.get(id(layer.weight))
    bias = names.get(id(layer.bias))
    uses = sum(own is layer.weight for _, own in problem.network.named_parameters(remove_duplicate=False))
    if weight is None or uses > 1 or weight in problem.parameters.masks:
        return None
    # A bias that cannot move would be scaled with the rest.
    return None if bias is None and layer.bias is not None else Head(layer, layer.out_features, weight, bias)


def _other_heads(problem: Problem, main: Head) -> list[Head]:
    flow = Flow.of(problem)
    # What follows outside the tapped layers, such as a loss with weights of its own, is part of the fitness.
    tapped = {main.taps.network.get_submodule(tap.layer) for tap in main.taps.taps} if main.taps else set()
    later = [layer for layer in flow.last if layer in tapped]
    if main.taps and main.layer in flow.inner and later:
        raise InputError(
            f"The taps on {type(main.taps.network).__name__} cannot be searched: "
            f"{_name_of(problem, later[-1])} runs after the head, which is taken to be "
            f"{main.taps.head_name!r}. Name another with add_taps(head=...), or leave add_taps out."
        )
    inside_main = set(main.layer.modules())
    heads = []
    for layer in flow.last:
        if layer in inside_main or not hasattr(layer, "in_features"):
            continue
        if (head := _as_head(problem, layer)) and head.outputs <= MOST_OUTPUTS:
            heads.append(head)
        elif not problem.exhaustive:
            problem.note(
                f"The head {_name_of(problem, layer)} is not fitted, because it is frozen or no ordinary "
                f"linear layer of up to {MOST_OUTPUTS:,} outputs."
            )
    return heads
