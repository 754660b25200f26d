"""Find a network's output layer, and give it other classes."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import nn

from pstl_lightning.networks.backbones.images import Backbone
from pstl_lightning.networks.taps import TAP_PARAMETERS, taps_of


def _skeleton(backbone: Backbone, classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                return backbone.build(classes)
        except (RuntimeError, NotImplementedError):  # Some constructors read the values of tensors.
            return backbone.build(classes)


@cache
def has_batch_norm(backbone: Backbone) -> bool:
    """Tell whether any layer normalises over the batch."""
    return any(isinstance(layer, nn.BatchNorm2d) for layer in _skeleton(backbone, 2).modules())


@cache
def output_tensors(backbone: Backbone) -> tuple[str, ...]:
    """Return the names of the parameters that have a row per class: those that grow with the class count."""
    small, large = _skeleton(backbone, 2), _skeleton(backbone, 3)
    shapes = {name: parameter.shape for name, parameter in large.named_parameters()}
    return tuple(name for name, parameter in small.named_parameters() if parameter.shape != shapes[name])


@cache
def tensor_names(backbone: Backbone) -> tuple[str, ...]:
    """Return the names in the network's ``state_dict``."""
    return tuple(_skeleton(backbone, 2).state_dict())


@torch.no_grad()
def select_outputs(network: nn.Module, names: Sequence[str], rows: Sequence[int | None], seed: int) -> None:
    """Make output ``i`` a copy of output ``rows[i]``, or a new one where that is None.

    Beside kept outputs, a new one starts near their mean, so that it neither takes their images nor lies
    far below them. If none is kept, the layer is drawn as torch draws a new one.
    """
    generator = torch.Generator().manual_seed(seed)
    kept = [output for output, row in enumerate(rows) if row is not None]
    sources = [row for row in rows if row is not None]
    for name in names:
        path, _, leaf = name.rpartition(".")
        layer, old = network.get_submodule(path), network.get_parameter(name)
        bound = old[0].numel() ** -0.5 if old.ndim > 1 else 0.0
        new = (bound * (2 * torch.rand(len(rows), *old.shape[1:], generator=generator) - 1)).to(old)
        if kept:
            new = old[sources].mean(0) + 0.1 * new
            new[kept] = old[sources]
        setattr(layer, leaf, nn.Parameter(new, old.requires_grad))
        for owner, count in ((layer, "out_features"), (layer, "out_channels"), (network, "num_classes")):
            if hasattr(owner, count):
                setattr(owner, count, len(rows))


@torch.no_grad()
def scale_outputs(network: nn.Module, head: Sequence[str], factor: float) -> None:
    """Multiply a network's outputs by ``factor``, through the parameters named in ``head`` and any taps."""
    for name in (*head, *(TAP_PARAMETERS[:2] if taps_of(network) else ())):
        network.get_parameter(name).mul_(factor)
