"""Which of a network's parameters a search may change, and changing them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from pstl_lightning.errors import InputError, listed
from pstl_lightning.networks.taps import is_tap


def select_parameters(network: nn.Module, patterns: str | Sequence[str] | None = None) -> dict[str, Tensor]:
    """Return the unfrozen parameters that match any pattern, by name. A shared parameter appears once.

    A pattern is a shell-style one for a parameter's full name (``head.*``), or the name of a submodule.
    Without patterns, embeddings are left out unless there is nothing else.

    Raises:
        InputError: If a pattern matches no parameter, or only frozen ones.
    """
    every = dict(network.named_parameters(remove_duplicate=False))
    # Only gradients take the taps to be frozen.
    free = {id(p) for name, p in every.items() if p.requires_grad or is_tap(name)}
    chosen: set[int] = set()
    for pattern in [patterns] if isinstance(patterns, str) else ["*"] if patterns is None else patterns:
        matches = {id(p) for name, p in every.items() if _matches(name, pattern)}
        if not matches:
            names = listed(reversed(every), 8)  # The last layers are the likeliest to be meant.
            raise InputError(f"parameters: {pattern!r} matches no parameter. Match one of: {names}.")
        if not matches & free:
            raise InputError(
                f"parameters: all that {pattern!r} matches is frozen. Unfreeze some, or use add_taps."
            )
        chosen |= matches & free
    if not chosen:
        raise InputError("parameters: the list is empty. Give a name pattern, such as '*'.")
    if patterns is None:
        chosen = chosen - _embeddings(network) or chosen
    return {name: p for name, p in network.named_parameters() if id(p) in chosen}


def _embeddings(network: nn.Module) -> set[int]:
    """Return the tables of tokens and positions, but for any that an output layer shares."""
    tables, shared = set(), set()
    for layer in network.modules():
        for name, tensor in layer.named_parameters(recurse=False):
            if (
                isinstance(layer, nn.Embedding | nn.EmbeddingBag)
                or "embed" in name
                or name.endswith("_token")
            ):
                tables.add(id(tensor))
            else:
                shared.add(id(tensor))
    return tables - shared


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def bias_of(weight: str) -> str:
    """Return the name that torch gives the bias that goes with a weight, as in ``lstm.bias_hh_l0``."""
    return "bias".join(weight.rsplit("weight", 1))


def layer_names(parameters: dict[str, Tensor]) -> list[str]:
    """Return the tensors that count as layers: all but the taps, and the biases of searched weights."""
    biases = {bias_of(name) for name in parameters if bias_of(name) != name}
    return [
        name
        for name, tensor in parameters.items()
        if name not in biases and tensor.numel() and not is_tap(name)
    ]


class SearchedParameters(dict[str, Tensor]):
    """The parameters that :func:`select_parameters` gives, which can be set for a while or for good."""

    def __init__(self, network: nn.Module, patterns: str | Sequence[str] | None = None) -> None:
        super().__init__(select_parameters(network, patterns))
        buffers = dict(network.named_buffers())
        self.masks = {
            name: mask != 0
            for name, tensor in self.items()
            if (mask := buffers.get(f"{name}_mask")) is not None and mask.shape == tensor.shape
        }
        """From the buffers named ``<parameter>_mask``: a weight is left alone where its mask is 0."""
        self.originals: dict[str, Tensor] = {}
        """The first values of the parameters that the search has changed."""

    def copies(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return copies of some parameters."""
        return {name: self[name].detach().clone() for name in names}

    def commit(self, weights: Mapping[str, Tensor]) -> None:
        """Set some parameters for good, except where connections are absent."""
        self.originals |= self.copies(name for name in weights if name not in self.originals)
        self._assign(weights)

    @contextmanager
    def trying(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Set some parameters, and copy the old values back afterwards: undoing by arithmetic drifts."""
        saved = self.copies(weights)
        try:
            self._assign(weights)
            yield
        finally:
            self._assign(saved)

    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, value in weights.items():
            self[name].copy_(
                torch.where(self.masks[name], value, self[name]) if name in self.masks else value
            )
