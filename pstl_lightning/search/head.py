"""A linear output layer, and making it give other outputs than its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.networks.taps import TAP_PARAMETERS, Taps


@dataclass(frozen=True)
class Head:
    """A linear output layer, with any taps, and the names under which the search may change them."""

    layer: nn.Module
    outputs: int
    weight: str | None
    bias: str | None
    taps: Taps | None = None
    prefix: str = ""
    """What precedes the names of the taps' parameters."""

    @property
    def has_idle_taps(self) -> bool:
        """Whether the network's outputs are the layer's own."""
        return self.taps is None or not any(getattr(self.taps.network, name).any() for name in TAP_PARAMETERS)

    @contextmanager
    def giving(self, outputs: Tensor, keep: Tensor | float = 0.0) -> Iterator[list[Tensor]]:
        """Make the layer give ``outputs`` plus ``keep`` times its own, which go into the yielded list.

        ``outputs`` is (rows, outputs), with a row for each position or each sample, or (outputs,) for all.
        """
        own: list[Tensor] = []

        def replace(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            output = output.dequantize() if output.is_quantized else output
            own.append(output)
            if (shaped := shaped_like(outputs, output)) is None:
                return output
            # Under autocast, what follows takes either precision, and half is too coarse to compare in.
            dtype = torch.float32 if torch.is_autocast_enabled(output.device.type) else output.dtype
            return (output.nan_to_num() * keep + shaped).to(dtype)

        with self.layer.register_forward_hook(replace):
            yield own


def shaped_like(rows: Tensor, output: Tensor) -> Tensor | None:
    """Return ``rows`` in a shape that broadcasts to a head's ``output``, or None if they do not fit it."""
    if rows.ndim < 2:
        return rows
    if rows.numel() == output.numel():
        return rows.reshape(output.shape)
    return rows[:, *[None] * (output.ndim - 2)] if len(rows) == len(output) else None
