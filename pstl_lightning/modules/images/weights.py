"""Build an image network from weights that come from outside: a hub or a weights file."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from pstl_lightning.datamodules.images.pixels import Ranges
from pstl_lightning.errors import InputError
from pstl_lightning.modules.supervised.metadata import json_entry, stored_names
from pstl_lightning.networks.backbones.images import Backbone, OwnBackbone, imagenet_classes
from pstl_lightning.networks.heads import output_tensors, tensor_names
from pstl_lightning.networks.loading import match_names, require_finite
from pstl_lightning.seeding import seeded

# Tensors that published files have or lack without changing the network's output.
OPTIONAL = ("num_batches_tracked", "AuxLogits.", "aux1.", "aux2.")


def load_network(backbone: Backbone, weights: Mapping[str, Tensor]) -> tuple[nn.Module, int]:
    """Return the network with these weights, and the number of outputs that they had: 0 if no head."""
    head = output_tensors(backbone)
    weights = _with_plain_head(match_names(weights, tensor_names(backbone)), head)
    outputs = len(weights[head[0]]) if head[0] in weights and weights[head[0]].ndim else 0
    with seeded("network"):
        network = backbone.checked_build(outputs or 1, drawn=not outputs)
    own = network.state_dict()
    problems = [f"they lack {name}" for name in own if name not in weights and (outputs or name not in head)]
    problems += [f"it has no {name}" for name in weights if name not in own]
    problems = [problem for problem in problems if not any(part in problem for part in OPTIONAL)]
    shared = {name: tensor for name, tensor in weights.items() if name in own}
    for name, tensor in shared.items():
        if tensor.shape != own[name].shape:
            problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(own[name].shape)}")
    if problems:
        more = f", and {len(problems) - 1} more differences" if len(problems) > 1 else ""
        raise InputError(
            f"The weights do not fit {backbone.name}: {problems[0]}{more}. Set the model's backbone and "
            "image_size to those that the weights were made with."
        )
    network.load_state_dict(shared, strict=False)
    require_finite(network, buffers_but=())
    return network, outputs


def class_names(backbone: Backbone, outputs: int, metadata: Mapping[str, str]) -> list[str] | None:
    """Return the names of a weights file's outputs, or None if nothing says what they are."""
    if names := stored_names(metadata, outputs):
        return names
    return imagenet_classes() if outputs == 1000 and not isinstance(backbone, OwnBackbone) else None


def pixel_ranges(metadata: Mapping[str, str]) -> Ranges:
    """Return the black and white that ``export_weights`` wrote. Other programs' files have none."""
    try:
        return {
            kind: (float(low), float(high))
            for kind, (low, high) in json_entry(metadata, "pixel_ranges").items()
        }
    except (TypeError, ValueError) as error:
        raise InputError("The weights' metadata 'pixel_ranges' is damaged. Correct or remove it.") from error


def _with_plain_head(weights: dict[str, Tensor], head: Sequence[str]) -> dict[str, Tensor]:
    """Take ``fc.1.weight`` for ``fc.weight``, where the head was replaced by dropout and one linear layer."""
    plain = {name: re.sub(r"\.\d+(\.\w+)$", r"\1", name) for name in weights}
    nested = {name: it for name, it in plain.items() if it in head and it not in weights}
    return (
        {nested.get(name, name): it for name, it in weights.items()} if len(nested) == len(head) else weights
    )
