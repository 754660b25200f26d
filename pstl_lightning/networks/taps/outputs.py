"""What the taps that have weights add to the head's outputs in one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps.checkpointing import Detached, outside_checkpoints
from pstl_lightning.networks.taps.layers import Site, Tap
from pstl_lightning.networks.taps.masks import Masks
from pstl_lightning.networks.taps.pooling import (
    Moments,
    by_position,
    dense,
    features,
    find_head_pooling,
    find_pooling,
    moments,
)
from pstl_lightning.networks.taps.weights import TapWeights, Use

Results = TypeVar("Results", bound=Sequence[Any])


class Adder:
    """Keeps a summary of each layer's inputs until the head has run."""

    def __init__(self, taps: Sequence[Tap], weights: TapWeights, use: Use, masks: Masks) -> None:
        self._taps = taps
        self._weights = weights
        self._use = use
        self._masks = masks
        self._pooled: dict[Site, Moments] = {}
        self._products: dict[Site, Tensor] = {}
        self.detached: list[Detached] = []

    def see(self, site: Site, inputs: Tensor) -> None:
        """Take what a layer is called on."""
        tap, use = self._taps[site.tap], self._use
        site = Site(site.tap, 0) if use.flat else site
        if site not in use.sites:
            return
        masks = self._masks.known(use.flat)
        inputs = dense(inputs, masks)
        if tap.reads_output and inputs.requires_grad:
            inputs = inputs.clone()  # The backward pass needs them, and an activation may overwrite them.
        # A network that was searched on rows treats further axes as more rows, as its linear layers do.
        if use.per_position or (inputs.ndim != 2 and tap.axis == -1 and not use.has_deviations):
            product = partial(_product, self._columns(site)[:, : tap.channels], tap.axis)
            (self._products[site],) = self._compute(site, product, inputs)
        if use.per_position:
            return
        if site.tap == len(self._taps) - 1:
            pooling = find_head_pooling(tap, inputs, masks)
        else:
            tap = replace(tap, in_attention=False) if use.flat else tap
            pooling = find_pooling(tap, inputs, use.sites[site], masks, self._masks.may_be_padded)
        if pooling:
            self._pooled[site] = self._compute(site, partial(moments, pooling), inputs)

    def finish(self, outputs: Tensor) -> Tensor:
        """Return the head's ``outputs`` with the taps."""
        weight, bias, gain = self._weights.parameters()
        total = outputs.float() * (1 + gain.float())
        by_sample = bias.float().expand(outputs.shape[0], -1) if outputs.ndim > 1 else bias.float()
        for site in self._use.sites:
            if (rows := self._rows(site, outputs)) is not None:
                total = total + rows.reshape(outputs.shape)
            elif (pooled := self._features(site, outputs)) is not None:
                by_sample = torch.addmm(
                    by_sample, pooled, self._columns(site)[:, : pooled.shape[1]].float().T
                )
            elif not weight.requires_grad:
                raise InputError(
                    f"The tap on {self._taps[site.tap].layer} saw nothing that it could read, so the outputs "
                    "would be wrong. Call the whole network as the search did, with any attention mask."
                )
        for _ in range(outputs.ndim - 2):
            by_sample = by_sample.unsqueeze(1)
        return (total + by_sample).to(outputs.dtype)

    def _rows(self, site: Site, outputs: Tensor) -> Tensor | None:
        if site not in self._products or (outputs.ndim == 2 and not self._use.per_position):
            return None
        sequence_first = self._taps[site.tap].sequence_first != self._use.sites[site]
        return by_position(self._products[site], outputs, sequence_first, self._masks.known())

    def _features(self, site: Site, outputs: Tensor) -> Tensor | None:
        if site not in self._pooled or outputs.ndim < 2:
            return None
        return features(self._pooled[site], outputs.shape[0], self._masks.windows)

    def _compute(self, site: Site, compute: Callable[[Tensor], Results], inputs: Tensor) -> Results:
        with outside_checkpoints(inputs):
            results = compute(inputs)
        if not (
            torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        ):
            self.detached.append(Detached(site.tap, inputs.shape, compute, results))
        return results

    def _columns(self, site: Site) -> Tensor:
        return self._weights.columns(self._weights.weight, site, self._use.sites[site])


def _product(columns: Tensor, axis: int, inputs: Tensor) -> tuple[Tensor]:
    return (inputs.movedim(axis, -1).float() @ columns.float().T,)
