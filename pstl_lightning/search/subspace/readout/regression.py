"""Linear models of the targets, each with every sample's outputs from a fit that has not seen it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_FOLDS, _ITERATIONS = 5, 25
_LOGISTIC_PENALTIES = (0.3, 0.03, 0.003)


@dataclass(frozen=True)
class Fit:
    """The outputs ``features @ weight + bias + trust * given outputs``."""

    weight: Tensor
    bias: Tensor
    trust: Tensor
    outputs: Tensor
    """For the unaugmented samples, as (samples, outputs)."""
    held_out: Tensor

    def scaled(self, factors: Tensor) -> "Fit":
        """Multiply each output. Those that trust the given outputs must share one factor."""
        return Fit(
            self.weight * factors,
            self.bias * factors,
            self.trust * factors[0],
            self.outputs * factors,
            self.held_out * factors,
        )

    def shifted(self, offsets: Tensor) -> "Fit":
        """Add to each output."""
        return Fit(
            self.weight, self.bias + offsets, self.trust, self.outputs + offsets, self.held_out + offsets
        )


class Spectrum:
    """One decomposition of centred ``features`` (rows, columns), from which every penalty's fit follows.

    It is that of the rows' products if they are fewer than the columns, and else of the columns'. Rows with
    the same number in ``groups``, such as a sample's augmented copies, are left out together.
    """

    def __init__(
        self, features: Tensor, groups: Tensor, intercept: bool, kernel: Tensor | None = None
    ) -> None:
        self.features, self.groups, self._intercept = features, groups, intercept / len(groups)
        self._axes: Tensor | None = None
        if kernel is None and len(features) > features.shape[1]:
            self.values, self._axes = _eigen(features.T @ features)
            self.vectors = features @ (self._axes / self.values.sqrt())
        else:
            self.values, self.vectors = _eigen(products(features) if kernel is None else kernel)
        order, sizes = groups.argsort(stable=True), groups.bincount()
        self._blocks = [
            order[sizes[groups[order]] == size].view(-1, size) for size in sizes.unique().tolist() if size
        ]

    def residuals(self, targets: Tensor, penalties: Tensor) -> Tensor:
        """Return ridge regression's leave-one-out residuals: (penalties, rows, outputs)."""
        kept = self.values / (self.values + penalties[:, None])
        projected, mean = self.vectors.T @ targets, self._intercept * targets.sum(0)
        residuals = targets - mean - self.vectors @ (kept[..., None] * projected)
        for rows in self._blocks:
            for block in rows.split(max(2**22 // (rows.shape[1] * len(self.values)), 1)):
                vectors, size = self.vectors[block], block.shape[1]
                hat = torch.stack([(vectors * vectors[:, [at]]) @ kept.T for at in range(size)], 1)
                rest = (1 + 1e-6) * torch.eye(size) - hat.movedim(-1, 0) - self._intercept
                own = residuals[:, block]
                residuals[:, block] = own / rest if size == 1 else torch.linalg.inv_ex(rest).inverse @ own
        return residuals

    def ridge(self, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and the bias, for a penalty per output."""
        values = self.values[:, None]
        mean = self._intercept * targets.sum(0)
        return self._weights(values.sqrt() / (values + penalties) * (self.vectors.T @ (targets - mean))), mean

    def logistic(self, shares: Tensor, samples: int) -> list[Fit]:
        """Fit multinomial logistic regression at a few penalties, each with all its folds at once.

        ``shares`` is (rows, classes), and a row's sum is its weight. The first ``samples`` rows are scored.
        """
        rows, classes = shares.shape
        label = torch.zeros(int(self.groups.max()) + 1, dtype=torch.long)
        label[self.groups] = shares.argmax(1)
        fold = (label.argsort(stable=True).argsort() % _FOLDS)[self.groups]
        used = (fold[:, None] != torch.arange(_FOLDS + 1))[..., None] * (
            samples / rows
        )  # The last fit uses all.
        # Scaled so that the loss curves about as much along each coefficient.
        scale = (self.values * samples / rows / classes + _LOGISTIC_PENALTIES[0]).rsqrt()[:, None]
        bias = bool(self._intercept) * (classes / samples) ** 0.5
        inputs = F.pad(self.vectors * (self.values.sqrt() * scale.T), (0, 1), value=bias)
        decay = F.pad(scale.square(), (0, 0, 0, 1), value=bias**2 * 0.1)
        weights, wanted = used * shares.sum(1)[:, None, None], used * shares[:, None]
        coefficients, fits = torch.zeros(inputs.shape[1], (_FOLDS + 1) * classes), []
        for penalty in _LOGISTIC_PENALTIES:

            def loss(penalty: float = penalty) -> Tensor:
                logs = (inputs @ coefficients).view(rows, -1, classes).log_softmax(2)
                pull = penalty * decay * coefficients
                coefficients.grad = torch.addmm(pull, inputs.T, (logs.exp() * weights - wanted).flatten(1))
                return (pull * coefficients).sum() / 2 - (logs * wanted).sum()

            options = {"max_iter": _ITERATIONS, "history_size": 5, "line_search_fn": "strong_wolfe"}
            torch.optim.LBFGS([coefficients], **options).step(loss)  # type: ignore[arg-type]
            outputs = (inputs[:samples] @ coefficients).view(samples, -1, classes)
            whole = coefficients[:, -classes:]
            held_out = outputs[torch.arange(samples), fold[:samples]]
            fits.append(
                Fit(
                    self._weights(whole[:-1] * scale),
                    bias * whole[-1],
                    torch.zeros(()),
                    outputs[:, -1],
                    held_out,
                )
            )
        return fits

    def _weights(self, coefficients: Tensor) -> Tensor:
        """From coefficients along the principal axes to the features' own."""
        if self._axes is not None:
            return self._axes @ coefficients
        return self.features.T @ (self.vectors @ (coefficients / self.values.sqrt()[:, None]))


def products(rows: Tensor) -> Tensor:
    """Return ``rows @ rows.T``, working out little more than one triangle."""
    found, step = rows.new_empty(len(rows), len(rows)), max(len(rows) // 6, 256)
    for start in range(0, len(rows), step):
        block = rows[start : start + step] @ rows[start:].T
        found[start : start + step, start:], found[start:, start : start + step] = block, block.T
    return found


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Leave out the directions that rounding alone picks."""
    values, vectors = torch.linalg.eigh(matrix)
    first = min(int((values <= 1e-6 * values[-1]).sum()), len(values) - 1)
    return values[first:].clamp_min(1e-12), vectors[:, first:]
