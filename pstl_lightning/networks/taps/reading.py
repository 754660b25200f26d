"""Read every tap of a forward pass for a search, and learn how each layer lays out its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import ref

import torch
from torch import Tensor

from pstl_lightning.networks.taps.layers import Site, Tap
from pstl_lightning.networks.taps.masks import Masks
from pstl_lightning.networks.taps.pooling import (
    Moments,
    Pooling,
    by_position,
    dense,
    features,
    find_head_pooling,
    find_pooling,
    moments,
)


@dataclass
class Reading:
    """What the taps saw while :meth:`Taps.reading` lasted."""

    features: dict[Site, Tensor] = field(default_factory=dict)
    """As (samples, columns), or per position as (rows of the head's outputs, channels).

    A tensor that several layers read appears once. The head's own inputs always appear.
    """
    unmasked: dict[Site, int] = field(default_factory=dict)
    """How many positions were pooled with no mask. If that varies between batches, some may be padding."""
    head_calls: int = 0
    late: list[str] = field(default_factory=list)
    """The layers that ran after the head."""


@dataclass
class Learnt:
    """What readings have shown of a network, and where the taps' weights therefore belong."""

    swapped: dict[tuple[Site, bool], bool] = field(default_factory=dict)
    """Whether a site's positions lie on another axis than declared, when pooled and when read per position.

    A batch with as many samples as positions does not tell, so the last answer stands.
    """
    last_calls: dict[int, int] = field(default_factory=dict)
    """By tap, the last call that could be read."""
    most_calls: int = 1
    irregular: set[int] = field(default_factory=set)
    """The taps that flat weights cannot describe."""


class Reader:
    """Fills a :class:`Reading` from one forward pass."""

    def __init__(self, taps: Sequence[Tap], learnt: Learnt, masks: Masks, per_position: bool) -> None:
        self._taps = taps
        self._learnt = learnt
        self._masks = masks
        self._per_position = per_position
        self._readers: dict[int, tuple[Site, ref[Tensor]]] = {}
        self._pooled: dict[Site, Moments] = {}
        self._unpooled: dict[Site, Tensor] = {}

    def see(self, site: Site, inputs: Tensor) -> None:
        """Take what a layer is called on."""
        tap = self._taps[site.tap]
        if site.call:
            self._learnt.irregular.add(site.tap)
            self._learnt.most_calls = max(self._learnt.most_calls, site.call + 1)
        if not self._claim(site, inputs):
            return
        inputs = dense(inputs, self._masks.known())
        if self._per_position:
            self._unpooled[site] = inputs.movedim(tap.axis, -1).to(torch.float32, copy=True)
        elif pooling := self._find_pooling(site, inputs):
            if pooling.mask is not None and pooling.mask is not self._masks.outermost:
                self._learnt.irregular.add(site.tap)
            self._pooled[site] = moments(pooling, inputs)

    def finish(self, reading: Reading, outputs: Tensor) -> None:
        """Keep what fits the head's ``outputs``."""
        windows = self._masks.windows
        found = {site: features(pooled, len(outputs), windows) for site, pooled in self._pooled.items()}
        found |= {site: self._find_rows(site, values, outputs) for site, values in self._unpooled.items()}
        reading.features = {site: values for site, values in found.items() if values is not None}
        reading.unmasked = {
            site: 0 if self._per_position else self._pooled[site].unmasked for site in reading.features
        }
        reading.head_calls += 1
        self._learnt.last_calls |= dict(sorted(reading.features))

    def _claim(self, site: Site, inputs: Tensor) -> bool:
        """Give a tensor to the first layer that reads it, or to one that reads the last features."""
        earlier, tensor = self._readers.get(id(inputs), (site, None))
        if tensor is not None and tensor() is inputs:
            if not self._taps[site.tap].final:
                return False
            if not self._taps[earlier.tap].final:
                self._pooled.pop(earlier, None)
                self._unpooled.pop(earlier, None)
        self._readers[id(inputs)] = site, ref(inputs)
        return True

    def _orders(self, site: Site) -> tuple[bool, bool]:
        swapped = self._learnt.swapped.get((site, self._per_position), False)
        return swapped, not swapped

    def _find_pooling(self, site: Site, inputs: Tensor) -> Pooling | None:
        tap, masks = self._taps[site.tap], self._masks
        if site.tap == len(self._taps) - 1:
            return find_head_pooling(tap, inputs, masks.known())
        for swapped in self._orders(site):
            if pooling := find_pooling(tap, inputs, swapped, masks.known(), masks.may_be_padded):
                self._learnt.swapped[site, False] = swapped
                return pooling
        return None

    def _find_rows(self, site: Site, values: Tensor, outputs: Tensor) -> Tensor | None:
        for swapped in self._orders(site):
            sequence_first = self._taps[site.tap].sequence_first != swapped
            if (rows := by_position(values, outputs, sequence_first, self._masks.known())) is not None:
                self._learnt.swapped[site, True] = swapped
                return rows
        return None
