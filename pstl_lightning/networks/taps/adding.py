"""Give a network taps, and find them again."""

from typing import TypeVar

import torch
from torch import nn

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps.hooks import Taps
from pstl_lightning.networks.taps.layers import find_head
from pstl_lightning.networks.taps.pretrained import load_pretrained_taps
from pstl_lightning.networks.taps.saving import StateDictHooks

Network = TypeVar("Network", bound=nn.Module)


def add_taps(network: Network, head: str | None = None) -> Network:
    """Let a search read every layer of ``network``, which is changed in place and returned.

    Its outputs stay as they are until a search moves the taps. Gradients leave the taps alone, and weights
    that were saved without them still load. A model from ``from_pretrained`` gets back the taps that
    ``save_pretrained`` wrote with its weights.

    Example::

        self.net = add_taps(timm.create_model("resnet18", pretrained=True, num_classes=6))

    Args:
        network: Any network that ends in a linear layer. It may be frozen, or quantised to int8.
        head: The name of that layer. Default: the last linear layer.

    Raises:
        InputError: If the network has no such layer, is TorchScript, or has layers whose size is not known.
    """
    if not isinstance(network, nn.Module):
        raise InputError(f"add_taps takes a torch.nn.Module, not {type(network).__name__}.")
    inner = getattr(network, "_orig_mod", network)  # torch.compile's wrapper
    if taps := taps_of(inner):
        if head not in (None, taps.head_name):
            taps.attach(find_head(inner, head))
        taps.follow_outputs()
    else:
        taps = vars(inner)["_pstl_taps"] = Taps(inner, find_head(inner, head))
        StateDictHooks(taps).register()
        load_pretrained_taps(taps)
    if any(hasattr(layer, "_orig_mod") for layer in network.modules()):
        torch.compiler.reset()  # What was compiled so far would ignore the taps.
    return network


def taps_of(network: nn.Module) -> Taps | None:
    """Return the taps that were added to this very module, on its present head."""
    taps: Taps | None = vars(network).get("_pstl_taps")
    if taps:
        taps.follow_head()
    return taps
