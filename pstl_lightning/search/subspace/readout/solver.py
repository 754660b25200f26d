"""Choosing among linear models of the features, by the fitness of samples that each has not seen."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.subspace.readout.regression import Fit, Spectrum
from pstl_lightning.search.subspace.readout.targets import Score, Targets, narrowed

_PENALTIES = 10 ** torch.arange(-3.5, 2.6, 0.5)
_BLENDS = (
    (0.0, 0.0, 1.0),
    (0.1, 0.2, 0.7),
    (0.0, 0.7, 0.3),
    (0.3, 0.4, 0.3),
    (0.48, 0.48, 0.04),
    (1.0, 0.0, 0.0),
)
"""The shares of variance that the early layers, the late ones and the last features may get."""
_BLEND_SAMPLES = 800
"""The blend is chosen on this many samples at most, since each costs the cube of their number."""
_FEW_COLUMNS = 2048


@dataclass(frozen=True)
class Features:
    """What the outputs may be a linear function of."""

    values: Tensor
    """(copies x samples, columns). The solver overwrites them."""
    widths: list[int]
    """Each tap's columns, in the order of the layers."""
    final: int
    """How many of the taps, at the end, read the last features."""
    groups: Tensor
    """For each sample, a number that its repeats share."""
    given: Tensor | None
    """The network's own outputs, (copies x samples, outputs)."""
    intercept: bool = True


@dataclass(frozen=True)
class Solution:
    """The best model, its held-out fitness per sample, and how it was found."""

    fit: Fit
    values: Tensor
    method: str
    tapped: bool


class Solver:
    """Regresses the targets on the features, and lets held-out fitness pick the model and its scale."""

    def __init__(self, features: Features, targets: Targets, score: Score, ranks: Ranks) -> None:
        self._features, self._targets, self._score, self._ranks = features, targets, score, ranks
        self._samples = len(features.groups)
        self._copies = len(features.values) // self._samples
        self._groups = features.groups.repeat(self._copies)
        self.candidates = 0
        earlier = len(features.widths) - features.final
        self._taps = (earlier - earlier // 2, earlier // 2, features.final)
        edges = [sum(features.widths[:end]) for end in (0, self._taps[0], earlier, len(features.widths))]
        self._parts = [slice(*pair) for pair in pairwise(edges)]

    def solve(self) -> list[Solution]:
        """Return the :func:`finalists`, in terms of the features as they were given."""
        values, intercept, last = self._features.values, self._features.intercept, self._parts[-1]
        mean = values.nan_to_num_(0, 0, 0).mean(0) * intercept
        deviations = values.sub_(mean).norm(dim=0) / len(values) ** 0.5
        # What varies by rounding alone is constant.
        deviations *= deviations > 1e-5 * mean.abs()
        # Few columns are most often the network's own inputs, whose scales may well mean something.
        scales = [
            self._scale(deviations, power) for power in ((0.5, 0) if last.start <= _FEW_COLUMNS else (0.5,))
        ]
        alone = Spectrum(values[:, last] * scales[0][last], self._groups, intercept)
        tried = self._solutions(alone, logistic=True, tapped=False)
        factors = {False: F.pad(scales[0][last], (last.start, 0))}
        if last.start and (scale := self._blend(scales))[: last.start].any():
            blended, factors[True] = Spectrum(values.mul_(scale), self._groups, intercept), scale
            # Logistic regression is dear, and seldom wins here unless it won on the last features.
            tapped = self._solutions(blended, finalists(tried)[0].method != "ridge", tapped=True)
            # With one sample a class, nothing held out beats outputs of zero, and chance would choose.
            blind = self._mean(self._scored(torch.zeros_like(self._targets.values)[None]))
            tried += [own for own in tapped if self._mean(own.values) < blind]

        def unscaled(found: Solution) -> Solution:
            fit, scale = found.fit, factors[found.tapped]
            weight = F.pad(fit.weight, (0, 0, len(scale) - len(fit.weight), 0)) * scale[:, None]
            return replace(found, fit=replace(fit, weight=weight, bias=fit.bias - mean @ weight))

        return list(map(unscaled, finalists(tried)))

    def _scale(self, deviations: Tensor, power: float) -> Tensor:
        """Return factors that give each part a total variance of 1, in equal shares for its taps.

        Within a tap, a ``power`` of 1 would even the deviations out. The last features keep their geometry.
        """
        counts, scales = [count for count in self._taps for _ in range(count)], []
        for position, own in enumerate(deviations.split(self._features.widths)):
            earlier = position < len(counts) - self._features.final
            scale = (own > 0) * own.clamp_min(0.1 * own.mean() + 1e-20) ** (-power * earlier)
            scales.append(scale / ((own * scale).norm() * counts[position] ** 0.5).clamp_min(1e-20))
        return torch.cat(scales)

    def _blend(self, scales: list[Tensor]) -> Tensor:
        """Return the factors, shares included, with the least leave-one-out error on unaugmented samples."""
        some, intercept = (
            slice(0, self._samples, -(-self._samples // _BLEND_SAMPLES)),
            self._features.intercept,
        )
        values, targets = self._features.values[some], self._targets.values[some]
        widths = torch.tensor([part.stop - part.start for part in self._parts])
        blends = [shares / shares.sum() for shares in torch.tensor(_BLENDS) * (widths > 0)]
        errors, factors = list[Tensor](), list[Tensor]()
        for scale in scales:
            kernels = torch.zeros(len(self._parts), len(values), len(values))
            for kernel, part in zip(kernels, self._parts, strict=True):
                for columns in zip(values[:, part].split(2048, 1), scale[part].split(2048), strict=True):
                    kernel.addmm_(block := torch.mul(*columns), block.T)
            kernels -= kernels.mean(1, keepdim=True) * intercept
            kernels -= kernels.mean(2, keepdim=True) * intercept
            for shares in blends:
                spectrum = Spectrum(
                    values, self._groups[some], intercept, torch.tensordot(shares, kernels, 1)
                )
                found = self._errors(spectrum.residuals(targets, _PENALTIES))
                errors.append(found.amin(0).sum() if self._targets.exact.all() else found.sum(1).min())
                factors.append(scale * shares.sqrt().repeat_interleave(widths))
        return factors[int(self._ranks.same(torch.stack(errors).argmin()))]

    def _errors(self, residuals: Tensor) -> Tensor:
        """Return each penalty's and output's error, in units that make outputs comparable."""
        exact, residuals = self._targets.exact, residuals[:, : self._samples]
        spread = self._targets.values.std(0, correction=0).clamp_min(1e-30)
        # Measured outcomes have outliers, which would decide a squared error.
        errors = (residuals.abs().mean(1) / spread).where(exact, residuals.square().mean(1))
        return errors.nan_to_num(torch.inf, torch.inf)

    def _solutions(self, spectrum: Spectrum, logistic: bool, tapped: bool) -> list[Solution]:
        fits = [("ridge", self._calibrated(self._ridge(spectrum, self._features.given)))]
        if fits[0][1].trust:
            fits.append(("ridge", self._calibrated(self._ridge(spectrum, None))))
        if logistic and self._targets.exclusive:
            shares = self._targets.values - self._targets.values.amin(1, keepdim=True)
            shares = shares / shares.sum(1).mean().clamp_min(1e-30)
            path = spectrum.logistic(shares.repeat(self._copies, 1), self._samples)
            fits += [("logistic", self._calibrated(fit)) for fit in path]
        return [Solution(fit, self._fitness(fit), method, tapped) for method, fit in fits]

    def _ridge(self, spectrum: Spectrum, given: Tensor | None) -> Fit:
        """Fit what is left of the targets beside a multiple of the given outputs, which may know the task."""
        targets = self._targets.values.repeat(self._copies, 1)
        penalties, samples = _PENALTIES * self._copies, self._samples
        residuals, trust = spectrum.residuals(targets, penalties), torch.zeros(len(penalties))
        if given is not None and (self._targets.exact.all() or not self._targets.exact.any()):
            centred = given - given.mean(1, keepdim=True) * self._targets.exclusive
            own = spectrum.residuals(centred, penalties)[:, :samples]
            sizes = own.square().sum((1, 2)).clamp_min(1e-30)
            trust = (own * residuals[:, :samples]).sum((1, 2)) / sizes
            # An untrained head explains nothing, and then its multiple would only add noise.
            trust = trust * (trust * sizes.sqrt() > 0.1 * residuals[:, :samples].norm(dim=(1, 2)))
            trust = trust.nan_to_num(0, 0, 0)
            best = int(self._errors(residuals[:, :samples] - trust[:, None, None] * own).sum(1).argmin())
            trust = trust[best]
            if trust:
                residuals = residuals[:, :samples] - trust * own
                targets = targets - trust * centred
        else:
            trust = trust[0]
        errors = self._errors(residuals)
        chosen = errors.sum(1).argmin().repeat(errors.shape[1])
        # Outcomes differ in how noisy they are, where classes share their noise.
        chosen = errors.argmin(0).where(self._targets.exact, chosen)
        left = residuals[:, :samples].gather(0, chosen.expand(1, samples, -1))[0]
        weight, bias = spectrum.ridge(targets, penalties[chosen])
        outputs = (
            torch.addmm(bias, spectrum.features[:samples], weight) + self._targets.values - targets[:samples]
        )
        return Fit(weight, bias, trust, outputs, self._targets.values - left)

    def _calibrated(self, fit: Fit) -> Fit:
        """Scale the outputs whose targets are only directions, and then shift each output that can be."""
        targets = self._targets
        if not targets.exact.all():
            factor = torch.ones(())
            for steps in (
                2.0 ** torch.tensor([0.0, -2, 2, 4, 6]),
                2 ** torch.tensor([0, -1.2, -0.6, 0.6, 1.2]),
                2 ** torch.tensor([0, -0.3, -0.15, 0.15, 0.3]),
            ):
                factors = (factor * steps)[:, None].where(~targets.exact, 1)
                factor = factor * steps[self._mean(self._scored(fit.held_out * factors[:, None])).argmin()]
            fit = fit.scaled(factor.where(~targets.exact, 1))
        if targets.exclusive or not self._features.intercept:
            return fit
        each = torch.eye(len(targets.exact), dtype=torch.bool)

        def probe(offsets: Tensor, trials: Tensor) -> Tensor:
            tried = trials[:, None].where(each, offsets).flatten(0, 1)
            return self._mean(self._scored(fit.held_out + tried[:, None])).view(trials.shape)

        width = (targets.values - fit.held_out).where(targets.exact, fit.held_out).std(0, correction=0)
        shifted = fit.shifted(narrowed(probe, torch.zeros_like(width), 2 * width, steps=8))
        return min(fit, shifted, key=lambda own: float(self._mean(self._fitness(own))))

    def _scored(self, outputs: Tensor) -> Tensor:
        self.candidates += len(outputs)
        return self._score(outputs)

    def _fitness(self, fit: Fit) -> Tensor:
        return self._scored(fit.held_out[None])[0]

    @staticmethod
    def _mean(values: Tensor) -> Tensor:
        return values.double().mean(-1).nan_to_num(torch.inf, torch.inf)


def finalists(solutions: list[Solution]) -> list[Solution]:
    """Return the best by held-out fitness and, if that trusts the given outputs, the best that does not.

    The given weights may have learnt these very samples, which leaving one out does not undo.
    """
    ranked = sorted(solutions, key=lambda own: float(Solver._mean(own.values)))
    return ranked[:1] + [own for own in ranked if ranked[0].fit.trust and not own.fit.trust][:1]
