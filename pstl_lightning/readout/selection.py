"""Fitting linear readouts, and ranking them by the loss of samples that each has not seen."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.errors import InputError
from pstl_lightning.readout.blending import Blender
from pstl_lightning.readout.calibration import fit_scale, fit_shifts
from pstl_lightning.readout.evidence import informative
from pstl_lightning.readout.features import Features
from pstl_lightning.readout.fits import Fit, Ranking
from pstl_lightning.readout.logistic import logistic_path
from pstl_lightning.readout.ridge import Spectrum
from pstl_lightning.readout.targets import Classes, Labels, Loss, Numbers, Targets

_RIDGE_PENALTIES = 10 ** torch.arange(-3.5, 2.6, 0.5)
"""Penalties are for features whose variances sum to 1."""
_LOGIT_PENALTIES: tuple[float, ...] = (0.2, 0.01, 5e-4, 2.5e-5)
_NUMBER_PENALTIES = tuple(5.0**power for power in range(1, -7, -1))
"""Closer together, since no scaling of the outputs makes up for a poor one."""
_DEFAULT_PENALTY = 0.3
_WORTH_GOING_ON = 0.02
"""The share of its lead over the constant answer that a penalty must add, for a lower one to be tried."""
_WORTH_TRUSTING = 0.1
"""The share of the residuals' length that the given outputs must explain. Less would only add noise."""
_TIE_BREAKER = 0.01
_SCALE_PRIOR = 2.0
"""Wide, since ridge regression's outputs are far from logits. It matters only if every sample is right."""
_MOST_IMPUTED = 0.1
"""Ridge regression takes a missing number to be the mean. With more missing, that shrinks it too far."""


@torch.no_grad()
def fit_readout(
    features: Features,
    targets: Targets,
    loss: Loss | None = None,
    *,
    intercept: bool = True,
    ridge_only: bool = False,
    overwrite: bool = False,
) -> Ranking:
    """Fit ridge and logistic regression to the final features and to a blend of all, and calibrate each.

    Args:
        features: With each sample's group, which cross-validation leaves out whole.
        targets: With each sample's weight, which must not be 0.
        loss: What ranks the fits, if that is not the targets' own loss. It is then also minimised directly.
        intercept: Whether the fits have a bias.
        ridge_only: Save time by leaving out the fits that have no closed form.
        overwrite: Save memory by working in ``features.values``.

    Raises:
        InputError: If there is no sample, or one without a label.
    """
    if not features.samples or not targets.labelled.all():
        raise InputError("A readout needs samples that all have a label. Leave out those that have none.")
    selector = _Selector(targets, loss, features.groups, intercept, ridge_only)
    # In a regression, noisy copies only imitate the penalty, so the unaugmented samples compete alone too.
    plain = [features.unaugmented()] if isinstance(targets, Numbers) and features.copies > 1 else []
    if not overwrite:
        features = replace(features, values=features.values.clone())
    default, *fits = selector.fits(features)
    for table in plain:
        fits += selector.fits(table)[1:]
    constant = selector.constant(default)
    ranked = sorted([constant, *fits], key=lambda fit: fit.loss)
    if not fits and selector.explains_anything(default):
        ranked = [default]
    return Ranking(ranked, constant, default, selector.judges, selector.candidates)


class _Selector:
    """Holds what all the fits share: the targets, the loss, and the samples that can judge."""

    def __init__(
        self,
        targets: Targets,
        loss: Loss | None,
        groups: Tensor,
        intercept: bool,
        ridge_only: bool,
    ) -> None:
        self._targets = targets
        self._loss = loss or targets
        self._intercept = intercept
        self._ridge_only = ridge_only
        self._responses = targets.responses()
        self._weights = targets.sample_weights() if isinstance(targets, Numbers) else None
        self.judges = informative(targets, groups)
        self._constant = self._best_constant()
        self.candidates = 0
        self._constant_loss = float(self._totals(self._constant.expand(1, *self._responses.shape)))

    def fits(self, features: Features) -> list[Fit]:
        """Return the default fit and then, if any sample can judge them, all the calibrated ones."""
        blender = Blender(features, self._intercept, self._weights)
        final = blender.final()
        default = blender.restored(self._default(final))
        if not self.judges.any():
            return [default]
        fits = [*self._ridges(final, features.given), *self._descents(final)]
        if isinstance(self._targets, Numbers) and sum(block.final for block in features.blocks) > 1:
            fits += self._on_last_block(final, features)
        if blended := blender.blended(self._blend_error):
            tapped = self._ridges(blended, features.given)
            # On a wide table logistic regression is dear, and seldom wins unless it won on the final blocks.
            is_wide = features.values.shape[1] > len(features.values)
            if not is_wide or min(fits, key=lambda fit: fit.loss).method != "ridge":
                tapped += self._descents(blended)
            fits += [replace(fit, tapped=True) for fit in tapped]
        return [default, *map(blender.restored, fits)]

    def _on_last_block(self, final: Spectrum, features: Features) -> list[Fit]:
        """Return the fits that a linear probe would make. The other final blocks may only dilute that one."""
        start = final.features.shape[1] - features.blocks[-1].width
        alone = sum(block.final for block in features.blocks) ** 0.5  # Its variance is then 1.
        last = Spectrum(alone * final.features[:, start:], final.groups, self._intercept, self._weights)
        fits = self._ridges(last, features.given)
        return [replace(fit, weight=F.pad(alone * fit.weight, (0, 0, start, 0))) for fit in fits]

    def constant(self, default: Fit) -> Fit:
        """Return the constant answer, with enough of ``default`` to choose among equally common classes."""
        centre = default.fitted.mean(0) if self._intercept else torch.zeros_like(self._constant)
        fit = default.transformed(_TIE_BREAKER, self._constant - _TIE_BREAKER * centre)
        blind = self._constant.expand_as(fit.fitted)
        return replace(fit, method="constant", cross_validated=blind, loss=self._constant_loss)

    def explains_anything(self, fit: Fit) -> bool:
        """Tell whether a fit beats the constant answer on the samples that it has learnt, at least."""
        learnt, blind = self._loss.totals(torch.stack([fit.fitted, self._constant.expand_as(fit.fitted)]))
        return bool(learnt < blind)

    def _best_constant(self) -> Tensor:
        constant = self._targets.constant()
        if not self._intercept:
            return torch.zeros_like(constant)
        if self._loss is not self._targets:
            unit = self._targets.spread if isinstance(self._targets, Numbers) else torch.ones_like(constant)
            for reach in (6 * unit, unit):
                constant = constant + fit_shifts(constant.expand_as(self._responses), self._loss, reach)
        return constant

    def _default(self, spectrum: Spectrum) -> Fit:
        samples, outputs = self._responses.shape
        copies = len(spectrum.groups) // samples
        if isinstance(self._targets, Classes):
            weight, bias = _nearest_mean(spectrum, self._targets.values.repeat(copies, 1))
        else:
            penalties = torch.full((outputs,), _DEFAULT_PENALTY * copies)
            weight, bias = spectrum.solve(self._responses.repeat(copies, 1), penalties)
        fitted = torch.addmm(bias, spectrum.features[:samples], weight)
        return Fit("default", weight, bias, fitted, self._constant.expand_as(fitted))

    def _ridges(self, spectrum: Spectrum, given: Tensor | None) -> list[Fit]:
        """Return the fit at the best penalty and, if they help, that beside a multiple of ``given`` too."""
        copies = len(spectrum.groups) // len(self._responses)
        responses = self._responses.repeat(copies, 1)
        residuals = spectrum.residuals(responses, _RIDGE_PENALTIES * copies)[:, : len(self._responses)]
        fits = [self._ridge(spectrum, responses, residuals)]
        if given is not None and given.isfinite().all():
            if isinstance(self._targets, Classes):
                given = given - given.mean(1, keepdim=True)
            own = spectrum.residuals(given, _RIDGE_PENALTIES * copies)[:, : len(self._responses)]
            if trust := self._trust(residuals, own):
                fit = self._ridge(spectrum, responses - trust * given, residuals - trust * own)
                fits.append(replace(fit, trust=trust, fitted=fit.fitted + trust * given[: len(fit.fitted)]))
        return list(map(self._calibrated, fits))

    def _ridge(self, spectrum: Spectrum, responses: Tensor, residuals: Tensor) -> Fit:
        samples, outputs = self._responses.shape
        errors = self._errors(residuals)
        # Numbers differ in how noisy they are, where classes share their noise.
        is_regression = isinstance(self._targets, Numbers)
        chosen = errors.argmin(0) if is_regression else errors.sum(1).argmin().repeat(outputs)
        weight, bias = spectrum.solve(responses, _RIDGE_PENALTIES[chosen] * (len(responses) // samples))
        fitted = torch.addmm(bias, spectrum.features[:samples], weight)
        left = residuals.gather(0, chosen.expand(1, samples, -1))[0]
        return Fit("ridge", weight, bias, fitted, self._responses - left)

    def _trust(self, residuals: Tensor, of_given: Tensor) -> float:
        """Return the multiple of the given outputs that best explains what the features leave."""
        residuals, of_given = residuals * self.judges[:, None], of_given * self.judges[:, None]
        lengths = of_given.norm(dim=(1, 2)).clamp_min(1e-15)
        explained = (of_given * residuals).sum((1, 2)) / lengths
        explains_enough = explained > _WORTH_TRUSTING * residuals.norm(dim=(1, 2))
        trusts = torch.where(explains_enough, explained / lengths, 0)
        errors = self._errors(residuals - trusts[:, None, None] * of_given)
        return float(trusts[errors.sum(1).argmin()])

    def _errors(self, residuals: Tensor, samples: slice = slice(None)) -> Tensor:
        """Return each penalty's and output's error on these samples, in comparable units."""
        if isinstance(self._targets, Numbers):
            # Measured outcomes have outliers, which would decide a squared error.
            errors = residuals.abs() / self._responses.std(0, correction=0).clamp_min(1e-30)
        else:
            errors = residuals.square()
        if self._weights is not None:
            errors = errors * self._weights[samples, None]
        return errors[:, self.judges[samples]].mean(1).nan_to_num(torch.inf, torch.inf)

    def _blend_error(self, spectrum: Spectrum, samples: slice) -> float:
        residuals = spectrum.residuals(self._responses[samples], _RIDGE_PENALTIES)
        errors = self._errors(residuals, samples)
        return float(errors.amin(0).sum() if isinstance(self._targets, Numbers) else errors.sum(1).min())

    def _descents(self, spectrum: Spectrum) -> list[Fit]:
        """Return the fits that have no closed form."""
        if self._ridge_only:
            return []
        losses = [self._loss] if self._loss is not self._targets and self._loss.has_slopes else []
        if not isinstance(self._targets, Numbers) or (
            not losses and (self._targets.weights == 0).float().mean() > _MOST_IMPUTED
        ):
            losses.append(self._targets)
        return [fit for loss in losses for fit in self._path(spectrum, loss)]

    def _path(self, spectrum: Spectrum, loss: Loss) -> Iterator[Fit]:
        penalties = _LOGIT_PENALTIES
        if isinstance(self._targets, Numbers):
            penalties = _NUMBER_PENALTIES
        elif 2 * len(spectrum.values) > len(self._responses):
            # So many axes separate any labels, and a lower penalty would only scale the outputs.
            penalties = _LOGIT_PENALTIES[:2]
        before = math.inf
        for fit in map(
            self._calibrated, logistic_path(spectrum, self._targets, loss, self._constant, penalties)
        ):
            yield fit
            if not before - fit.loss > _WORTH_GOING_ON * abs(self._constant_loss - fit.loss):
                return
            before = fit.loss

    def _calibrated(self, fit: Fit) -> Fit:
        """Scale logits, and shift the outputs that do not compete. Then note the loss."""
        # The labels' best shifts depend on the scale, and the best scale on the shifts.
        for _ in range(2 if isinstance(self._targets, Labels) else 1):
            if not isinstance(self._targets, Numbers):
                fit = self._scaled(fit)
            if self._intercept and not isinstance(self._targets, Classes):
                fit = self._shifted(fit)
        return replace(fit, loss=float(self._totals(fit.cross_validated[None])))

    def _scaled(self, fit: Fit) -> Fit:
        # Scaling leaves each label's mean logit in place.
        centre = fit.cross_validated.mean(0) * (self._intercept and isinstance(self._targets, Labels))
        centre = centre.nan_to_num(0, 0, 0)
        factor = fit_scale(
            fit.cross_validated - centre,
            lambda outputs: self._totals(outputs + centre) / self._targets.stiffness()[0],
            _SCALE_PRIOR,
        )
        return fit.transformed(factor, (1 - factor) * centre)

    def _shifted(self, fit: Fit) -> Fit:
        is_regression = isinstance(self._targets, Numbers)
        errors = self._responses - fit.cross_validated if is_regression else fit.cross_validated
        return fit.transformed(
            1, fit_shifts(fit.cross_validated, self._loss, 2 * errors.std(0, correction=0))
        )

    def _totals(self, outputs: Tensor) -> Tensor:
        """Return each candidate's loss. A sample that cannot judge gets the constant under all of them."""
        self.candidates += len(outputs)
        return self._loss.totals(outputs.where(self.judges[:, None], self._constant))


def _nearest_mean(spectrum: Spectrum, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the bias whose largest output is that of the nearest class mean.

    Ridge regression would mask some classes where they outnumber the columns.
    """
    counts = shares.sum(0)
    means = spectrum.features.T @ shares / counts.clamp_min(1e-12)
    # Of a sample that it has learnt, it is then about three quarters sure.
    sharpness = 1 + math.log(len(counts))
    if not spectrum.intercept:
        return sharpness * F.normalize(means, dim=0), torch.zeros_like(counts)
    return sharpness * means, sharpness * (-means.square().sum(0) / 2).where(counts > 0, -2)
