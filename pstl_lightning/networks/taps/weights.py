"""The taps' three parameters. The shape of ``tap_weight`` says what it holds.

======================================  =====================================================================
(outputs, 2 * channels)                 Flat. For each tap, each channel's mean and then its deviation, on
                                        the layer's last call and under the outermost mask.
(outputs, orders, calls, 2 * channels)  The same for each call. The second order, if there is one, holds the
                                        sites whose positions lie on another axis than declared, as in XLNet.
(outputs, orders, calls, channels)      Per position: each channel's value at each of the head's positions.
======================================  =====================================================================
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pstl_lightning.networks.taps.layers import MOST_CALLS, Site, Tap

TAP_PARAMETERS = ("tap_weight", "tap_bias", "tap_gain")
"""What :func:`add_taps` adds. Outputs are ``head * (1 + tap_gain) + tap_weight @ features + tap_bias``."""


class Use(NamedTuple):
    """What the parameters ask of a forward pass. Compiled and exported code cannot look for itself."""

    sites: dict[Site, bool]
    """Those that have weights, and whether their positions lie on another axis than declared."""
    changes_outputs: bool = False
    flat: bool = True
    per_position: bool = False
    has_deviations: bool = False
    """Pooled weights with none were fitted to inputs that had no positions."""


class TapWeights:
    """The parameters lie on the network itself, which gains no child.

    They change shape in place, because optimizers hold them and checkpoints count them.
    """

    def __init__(self, network: nn.Module, taps: Sequence[Tap], outputs: int) -> None:
        self._network = network
        self._edges = [0, *accumulate(tap.channels for tap in taps)]
        self._channels = self._edges[-1]
        self.clear(outputs)

    @property
    def weight(self) -> Tensor:
        """``tap_weight``."""
        return self.parameters()[0]

    def parameters(self) -> list[Tensor]:
        """Return the weight, the bias and the gain."""
        return [getattr(self._network, name) for name in TAP_PARAMETERS]

    def clear(self, outputs: int) -> None:
        """Start again from zeros."""
        own = (tensor for name, tensor in self._network.named_parameters() if name not in TAP_PARAMETERS)
        like = next((tensor for tensor in own if tensor.is_floating_point()), torch.empty(0))
        shapes = [(outputs, 2 * self._channels), (outputs,), (1,)]
        for name, shape in zip(TAP_PARAMETERS, shapes, strict=True):
            self.put(name, like.new_zeros(shape))

    def put(self, name: str, values: Tensor) -> None:
        """Give a parameter new values of any shape."""
        old = getattr(self._network, name, None)
        with torch.inference_mode(False):
            values = values.detach().clone(memory_format=torch.contiguous_format)
            if old is None or old.is_meta:
                self._network.register_parameter(name, nn.Parameter(values, requires_grad=False))
            else:
                old.data = values
                old.grad = None

    def can_hold(self, shape: Sequence[int]) -> bool:
        """Tell whether a ``tap_weight`` of this shape is one for these layers and outputs."""
        outputs = len(self.weight)
        if len(shape) != 4:
            return tuple(shape) == (outputs, 2 * self._channels)
        is_wide_enough = shape[3] in (self._channels, 2 * self._channels)
        return shape[0] == outputs and shape[1] in (1, 2) and 1 <= shape[2] <= MOST_CALLS and is_wide_enough

    def is_per_position(self, weight: Tensor) -> bool:
        """Tell whether ``weight`` multiplies unpooled inputs."""
        return weight.shape[-1] == self._channels

    def columns(self, weight: Tensor, site: Site, swapped: bool) -> Tensor:
        """Return the view of ``weight`` that belongs to a site, as (outputs, columns)."""
        per_channel = 1 if self.is_per_position(weight) else 2
        start, end = (per_channel * edge for edge in self._edges[site.tap : site.tap + 2])
        return weight[:, start:end] if weight.ndim == 2 else weight[:, int(swapped), site.call, start:end]

    def grow(self, orders: int, calls: int, per_position: bool, last_calls: dict[int, int]) -> None:
        """Have at least so many orders and calls. Flat weights go to the ``last_calls`` of their taps."""
        old = self.weight.detach()
        is_kept = self.is_per_position(old) == per_position
        if is_kept and old.ndim == 4:
            orders = max(orders, old.shape[1])
            calls = max(calls, old.shape[2])
        new = old.new_zeros(len(old), orders, calls, self._channels * (1 if per_position else 2))
        if is_kept:
            for site, swapped in self.use().sites.items():
                place = Site(site.tap, last_calls.get(site.tap, 0)) if old.ndim == 2 else site
                self.columns(new, place, swapped).copy_(self.columns(old, site, swapped))
        self.put("tap_weight", new)

    def select_outputs(self, rows: Sequence[int | None]) -> None:
        """Make output ``i`` a copy of output ``rows[i]``, or the mean of those kept where that is None."""
        kept = [row for row in rows if row is not None]
        if not kept:
            self.clear(len(rows))
            return
        for name, old in zip(TAP_PARAMETERS[:2], self.parameters(), strict=False):
            mean = old[kept].mean(0)
            self.put(name, torch.stack([mean if row is None else old[row] for row in rows]))

    def use(self) -> Use:
        """Look at which weights are not zero. If gradients train them, any may be."""
        weight, bias, gain = self.parameters()
        if weight.is_meta:
            return Use({})
        per_position = self.is_per_position(weight)
        used = weight.detach().any(0)
        if not (used.any() or weight.requires_grad):
            return Use({}, bool(bias.any() | gain.any()), weight.ndim == 2, per_position)
        used = used[None, None] if weight.ndim == 2 else used
        # How many columns are used up to the end of each tap's means, and of its deviations.
        pairs = zip(self._edges, self._edges[1:], strict=False)
        ends = [(end, end) if per_position else (start + end, 2 * end) for start, end in pairs]
        totals = used.cumsum(-1)[..., [end - 1 for pair in ends for end in pair]]
        counts = totals.diff(prepend=torch.zeros_like(totals[..., :1])).unflatten(-1, (-1, 2))
        sites = {Site(tap, call): bool(order) for order, call, tap in counts.any(-1).nonzero().tolist()}
        if weight.requires_grad:
            sites = {
                Site(tap, call): False for tap in range(len(ends)) for call in range(used.shape[1])
            } | sites
        return Use(
            sites,
            changes_outputs=bool(sites) or bool(bias.any() | gain.any()),
            flat=weight.ndim == 2,
            per_position=per_position,
            has_deviations=weight.requires_grad or bool(counts[..., 1].any()),
        )
