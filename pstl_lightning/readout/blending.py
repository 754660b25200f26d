"""How much each block of features counts: its scale, and the share of early, late and final layers."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.readout.features import Features
from pstl_lightning.readout.fits import Fit
from pstl_lightning.readout.ridge import Spectrum

_BLENDS = (
    (0.0, 0.0, 1.0),
    (0.1, 0.2, 0.7),
    (0.0, 0.7, 0.3),
    (0.3, 0.4, 0.3),
    (0.48, 0.48, 0.04),
    (1.0, 0.0, 0.0),
)
"""The shares of variance that the early layers, the late ones and the final features may get."""
_BLEND_SAMPLES = 800
"""The blend is chosen on this many samples at most, since each costs the cube of their number."""
_FEW_COLUMNS = 2048
_ROUNDING = 2e-5


class Blender:
    """Centres and scales the features, which it overwrites, and puts fits back in their first terms."""

    def __init__(self, features: Features, intercept: bool, weights: Tensor | None) -> None:
        self._features = features
        self._intercept = intercept
        self._groups = features.groups.repeat(features.copies)
        self._weights = None if weights is None else weights.repeat(features.copies)
        values = features.values.nan_to_num_(0, 0, 0)
        mean = values.mean(0) if self._weights is None else self._weights @ values / self._weights.sum()
        self._mean = mean if intercept else torch.zeros_like(mean)
        deviations = values.sub_(self._mean).norm(dim=0) / len(values) ** 0.5
        widths = [block.width for block in features.blocks]
        self._deviations = list(map(_beyond_rounding, deviations.split(widths), self._mean.split(widths)))

        earlier = sum(not block.final for block in features.blocks)
        ends = (0, earlier - earlier // 2, earlier, len(widths))
        self._blocks_in_part = [end - start for start, end in pairwise(ends)]
        self._parts = [slice(sum(widths[:start]), sum(widths[:end])) for start, end in pairwise(ends)]
        self._final = self._parts[-1]
        self._scale = self._evened(power=0.5)
        self._blend = self._scale

    def final(self) -> Spectrum:
        """Return the spectrum of the final blocks alone. Ask for it before :meth:`blended`."""
        values = self._features.values[:, self._final] * self._scale[self._final]
        return Spectrum(values, self._groups, self._intercept, self._weights)

    def blended(self, error: Callable[[Spectrum, slice], float]) -> Spectrum | None:
        """Return the spectrum of the blend with the least ``error``, unless that is the final blocks alone.

        ``error`` is given a blend's spectrum for some unaugmented samples, and which those are.
        """
        if not self._final.start:
            return None
        samples = self._features.samples
        some = slice(0, samples, -(-samples // _BLEND_SAMPLES))
        values, groups = self._features.values[some], self._groups[some]
        widths = torch.tensor([part.stop - part.start for part in self._parts])
        blends = [shares / shares.sum() for shares in torch.tensor(_BLENDS) * (widths > 0)]
        scales = [self._scale]
        # Few columns are most often the network's own inputs, whose scales may well mean something.
        if self._final.start <= _FEW_COLUMNS:
            scales.append(self._evened(power=0))
        tried = []
        for scale in scales:
            kernels = self._kernels(values, scale)
            for shares in blends:
                spectrum = Spectrum(
                    values, groups, self._intercept, kernel=torch.tensordot(shares, kernels, 1)
                )
                tried.append((error(spectrum, some), scale * shares.sqrt().repeat_interleave(widths)))
        _, self._blend = min(tried, key=lambda pair: pair[0])
        if not self._blend[: self._final.start].any():
            return None
        return Spectrum(self._features.values.mul_(self._blend), self._groups, self._intercept, self._weights)

    def restored(self, fit: Fit) -> Fit:
        """Return a fit on either spectrum in terms of the features as they were given."""
        if fit.tapped:
            weight = fit.weight * self._blend[:, None]
        else:
            weight = F.pad(fit.weight * self._scale[self._final, None], (0, 0, self._final.start, 0))
        return replace(fit, weight=weight, bias=fit.bias - self._mean @ weight)

    def _evened(self, power: float) -> Tensor:
        """Return factors that give each part a total variance of 1, in equal shares for its blocks.

        Within a block, a ``power`` of 1 would even the deviations out. Final blocks keep their geometry.
        """
        blocks = self._features.blocks
        peers = [count for count in self._blocks_in_part for _ in range(count)]
        scales = []
        for block, count, deviations in zip(blocks, peers, self._deviations, strict=True):
            floored = deviations.clamp_min(0.1 * deviations.mean() + 1e-20)
            scale = (deviations > 0) * floored ** (0 if block.final else -power)
            scales.append(scale / ((deviations * scale).norm() * count**0.5).clamp_min(1e-20))
        return torch.cat(scales)

    def _kernels(self, values: Tensor, scale: Tensor) -> Tensor:
        """Return each part's products of the scaled rows: (parts, rows, rows)."""
        kernels = torch.zeros(len(self._parts), len(values), len(values))
        for kernel, part in zip(kernels, self._parts, strict=True):
            for columns, factors in zip(values[:, part].split(2048, 1), scale[part].split(2048), strict=True):
                scaled = columns * factors
                kernel.addmm_(scaled, scaled.T)
        if self._intercept:
            kernels -= kernels.mean(1, keepdim=True)
            kernels -= kernels.mean(2, keepdim=True)
        return kernels


def _beyond_rounding(deviations: Tensor, means: Tensor) -> Tensor:
    """Return a block's deviations, with 0 where a column, or the whole block, varies by rounding alone."""
    varies = (deviations > _ROUNDING * means.abs()) & (deviations.norm() > _ROUNDING * means.norm())
    return deviations.where(varies, 0)
