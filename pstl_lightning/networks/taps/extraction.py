"""From a network's forward pass to a table of features."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pstl_lightning.networks.taps.hooks import Taps
from pstl_lightning.networks.taps.layers import Site
from pstl_lightning.networks.taps.reading import Reading
from pstl_lightning.readout import Block

_MOST_SIDE, _MOST_VALUES = 4096, 2**28
"""A readout costs the cube of the rows or the columns, whichever are fewer, and holds every value."""


class Extractor:
    """Reads a network's ``taps`` or, if it has none, the inputs of its ``head``."""

    def __init__(self, head: nn.Module, taps: Taps | None = None, per_position: bool = False) -> None:
        self._head = head
        self._taps = taps
        self.per_position = per_position
        self.head_site = taps.head_site if taps else Site(0, 0)

    def is_final(self, site: Site) -> bool:
        """Tell whether a site reads the network's last features."""
        return self._taps is None or self._taps.is_final(site)

    def name(self, site: Site) -> str:
        """Return the name of a site's layer."""
        return self._taps.taps[site.tap].layer if self._taps else "head"

    @contextmanager
    def reading(self) -> Iterator[Reading]:
        """Yield what the next forward pass shows."""
        if self._taps:
            with self._taps.reading(self.per_position) as reading:
                yield reading
            return
        reading = Reading(unmasked={self.head_site: 0})

        def note(_: nn.Module, args: Any, kwargs: Any) -> None:
            inputs = (*args, *kwargs.values())[0].to(torch.float32, copy=True)
            reading.features[self.head_site] = (
                inputs.flatten(0, -2) if self.per_position else inputs.flatten(1)
            )

        with self._head.register_forward_pre_hook(note, with_kwargs=True):
            yield reading


@dataclass(frozen=True)
class Columns:
    """The columns that are taken from each site, in the table's order: the final sites last."""

    by_site: dict[Site, Tensor]
    blocks: list[Block]
    head_site: Site
    per_position: bool

    @classmethod
    def choose(
        cls, extractor: Extractor, features: Mapping[Site, Tensor], rows: int, random: torch.Generator
    ) -> "Columns":
        """Take every column or, for very many ``rows``, the last features and a random share of the rest."""
        widths = {site: features[site].shape[1] for site in sorted(sorted(features), key=extractor.is_final)}
        most = _MOST_VALUES // rows if rows <= _MOST_SIDE else min(_MOST_SIDE, _MOST_VALUES // (2 * rows))
        final = sum(width for site, width in widths.items() if extractor.is_final(site))
        share = max(most - final, 0) / max(sum(widths.values()) - final, 1)
        by_site = {}
        for site, width in widths.items():
            if extractor.is_final(site) or share >= 1:
                by_site[site] = torch.arange(width)
            elif share:
                by_site[site] = torch.randperm(width, generator=random)[: ceil(share * width)].sort().values
        blocks = [
            Block(extractor.name(site), len(own), extractor.is_final(site)) for site, own in by_site.items()
        ]
        return cls(by_site, blocks, extractor.head_site, extractor.per_position)

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks)

    @property
    def final_start(self) -> int:
        """The first column of the last features."""
        return sum(block.width for block in self.blocks if not block.final)

    @property
    def head_span(self) -> slice | None:
        """Where the head's own inputs lie, which is at the end if anywhere."""
        columns = self.by_site.get(self.head_site)
        return None if columns is None else slice(self.width - len(columns), self.width)

    def table(self, reading: Reading, rows: int, unmasked: Mapping[Site, int]) -> tuple[Tensor, Tensor]:
        """Return a reading as (rows, columns) on the CPU, and mark the columns that it lacks.

        A site counts as lacking if it pooled another number of positions with no mask than ``unmasked`` says.
        """
        parts, lacking = [], []
        for site, columns in self.by_site.items():
            found = reading.features.get(site)
            is_sound = found is not None and len(found) == rows and reading.unmasked[site] == unmasked[site]
            if found is None or not is_sound:
                parts.append(torch.zeros(rows, len(columns)))
            else:
                parts.append((found if len(columns) == found.shape[1] else found[:, columns]).cpu())
            lacking.append(torch.full((len(columns),), not is_sound))
        return torch.cat(parts, 1), torch.cat(lacking)


@contextmanager
def returned_by(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the tensors which ``network`` returns."""
    returned: list[Tensor] = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        returned.extend(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))

    with network.register_forward_hook(note):
        yield returned


@contextmanager
def inputs_that_count(taps: Taps) -> Iterator[list[Tensor]]:
    """Yield a list that ends up with the inputs (samples, channels) of a head that runs on every position.

    They are those at the position whose outputs the network returns, as a decoder does its last token's.
    If there is none, they are the mean over the positions.
    """
    calls: list[tuple[Tensor, Tensor]] = []
    found: list[Tensor] = []
    with (
        taps.head.register_forward_hook(lambda _, args, output: calls.append((args[0], output))),
        returned_by(taps.network) as returned,
    ):
        yield found
    for inputs, outputs in calls[:1]:
        inputs, outputs = inputs.float().flatten(1, -2), outputs.float().flatten(1, -2)
        for pooled in [own for own in returned if own.shape == outputs[:, 0].shape][:1]:
            gaps, positions = (outputs - pooled[:, None]).abs().amax(2).min(1)
            picked = inputs[torch.arange(len(inputs)), positions]
            found.append(inputs.mean(1) if gaps.any() else picked)
