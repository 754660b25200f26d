"""The parameters with which a head and its taps give a fit's outputs."""

import torch
from torch import Tensor

from pstl_lightning.networks.taps import TAP_PARAMETERS
from pstl_lightning.networks.taps.extraction import Columns
from pstl_lightning.readout import Fit
from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem


def parameters_for(
    problem: Problem, head: Head, columns: Columns, fit: Fit, bare: Fit | None, is_pooled: bool
) -> dict[str, Tensor]:
    """Return them by name. With taps, the head holds the ``bare`` fit, and the taps the difference."""
    if head.taps is None:
        new = _head_holding(problem, head, fit)
    else:
        head.taps.make_room(columns.by_site, columns.per_position)
        new = _taps_holding(problem, head, columns, fit)
        if bare is not None:
            new |= _head_holding(problem, head, bare)
            # The taps cannot undo a head whose outputs the network pools. Its gain of -1 silences it.
            if not is_pooled:
                _make_up_for_head(problem, head, new, fit.trust)
    return {name: value.to(problem.parameters[name]) for name, value in new.items()}


def _present(problem: Problem, name: str) -> Tensor:
    return problem.parameters[name].detach().to("cpu", torch.float32, copy=True)


def _head_holding(problem: Problem, head: Head, fit: Fit) -> dict[str, Tensor]:
    parts = ((head.weight, fit.weight.T), (head.bias, fit.bias))
    return {name: fit.trust * _present(problem, name) + change for name, change in parts if name}


def _taps_holding(problem: Problem, head: Head, columns: Columns, fit: Fit) -> dict[str, Tensor]:
    """Return the taps that give the fit's outputs beside the present head."""
    assert head.taps is not None
    names = [head.prefix + name for name in TAP_PARAMETERS]
    weight, bias, gain = (_present(problem, name) for name in names)
    weight *= fit.trust
    parts = fit.weight.T.split([block.width for block in columns.blocks], 1)
    for (site, chosen), part in zip(columns.by_site.items(), parts, strict=True):
        head.taps.weight_at(weight, site)[:, chosen] += part
    return dict(zip(names, (weight, fit.trust * bias + fit.bias, fit.trust * (1 + gain) - 1), strict=True))


def _make_up_for_head(problem: Problem, head: Head, new: dict[str, Tensor], trust: float) -> None:
    """Change the taps in ``new`` so that the outputs stay, although the head's parameters are replaced."""
    assert head.taps is not None and head.weight is not None
    weight, bias, gain = (new[head.prefix + name] for name in TAP_PARAMETERS)
    kept = trust * (1 + _present(problem, head.prefix + TAP_PARAMETERS[2]))
    on_inputs = head.taps.weight_at(weight, head.taps.head_site)[:, : new[head.weight].shape[1]]
    for name, tap in ((head.weight, on_inputs), (head.bias, bias)):
        if name:
            tap += kept * _present(problem, name)
            tap -= new[name]
    gain.zero_()
