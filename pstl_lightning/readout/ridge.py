"""Ridge regression at many penalties at once, with the outputs that leaving each group out would give."""

import torch
from torch import Tensor
from torch.nn import functional as F

_ONE = 1 + 1e-6
"""A little more, so that a leverage which rounds to 1 divides by no zero."""
_AT_ONCE = 2**22
"""How many values of the eigenvectors are gathered in one step."""


class Spectrum:
    """One eigendecomposition, from which the fit at any penalty follows.

    It is that of the rows' products if they are fewer than the columns, and else of the columns'.

    Args:
        features: (rows, columns). With an intercept they must be centred, by ``weights`` if there are any.
        groups: (rows,). Rows with the same number are left out together.
        intercept: Whether the fits have one. It is not penalised.
        weights: (rows,), all positive. Default: every row counts once.
        kernel: The rows' products, if they are at hand or not linear. Only residuals are then to be had.
    """

    def __init__(
        self,
        features: Tensor,
        groups: Tensor,
        intercept: bool = True,
        weights: Tensor | None = None,
        kernel: Tensor | None = None,
    ) -> None:
        self.features = features
        self.groups = groups
        self.intercept = intercept
        self._roots = torch.ones(len(groups), 1) if weights is None else weights.sqrt()[:, None]
        # The direction, among the rows, that the intercept fits.
        self._level = self._roots / self._roots.norm() if intercept else torch.zeros_like(self._roots)
        weighted = features if weights is None else features * self._roots
        self._axes: Tensor | None = None
        if kernel is None and len(features) > features.shape[1]:
            self.values, self._axes = _eigen(weighted.T @ weighted)
            self._vectors = weighted @ (self._axes / self.values.sqrt())
        else:
            self.values, self._vectors = _eigen(_products(weighted) if kernel is None else kernel)

    def residuals(self, targets: Tensor, penalties: Tensor) -> Tensor:
        """Return what fits without each row's group leave of the targets: (penalties, rows, outputs)."""
        kept = self.values / (self.values + penalties[:, None])
        targets = self._roots * targets
        residuals = targets - self._level * (self._level.T @ targets)
        residuals = residuals - self._vectors @ (kept[..., None] * (self._vectors.T @ targets))
        for rows in self._groups_by_size():
            # With the intercept's, as (groups, size, axes).
            vectors = torch.cat([self._vectors[rows], self._level[rows]], 2)
            residuals[:, rows] = _left_out(residuals[:, rows], vectors, F.pad(kept, (0, 1), value=1))
        return residuals / self._roots

    def solve(self, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights (columns, outputs) and the bias, for a penalty per output."""
        targets = self._roots * targets
        bias = (self._level.T @ targets)[0] / self._roots.norm()
        projected = self._vectors.T @ (targets - self._roots * bias)
        values = self.values[:, None]
        return self.weights(values.sqrt() / (values + penalties) * projected), bias

    def coordinates(self) -> Tensor:
        """Return the features along their principal axes: (rows, rank)."""
        return (self._vectors * self.values.sqrt()).div_(self._roots)

    def weights(self, coefficients: Tensor) -> Tensor:
        """Turn coefficients along the principal axes into those of the features' own columns."""
        if self._axes is not None:
            return self._axes @ coefficients
        by_row = self._vectors @ (coefficients / self.values.sqrt()[:, None])
        return self.features.T @ (self._roots * by_row)

    def _groups_by_size(self) -> list[Tensor]:
        """Return the rows of equally large groups, as (groups, size), a memory's worth at a time."""
        order = self.groups.argsort(stable=True)
        sizes = self.groups.bincount()[self.groups[order]]
        return [
            rows
            for size in sizes.unique().tolist()
            for rows in order[sizes == size].view(-1, size).split(_AT_ONCE // (size * len(self.values)) + 1)
        ]


def _left_out(residuals: Tensor, vectors: Tensor, kept: Tensor) -> Tensor:
    """Undo what each group's rows did for their own ``residuals`` (penalties, groups, size, outputs).

    That solves ``(1 - leverage) x = residuals``, where the leverage is ``vectors * kept @ vectors.mT``.
    """
    _, size, axes = vectors.shape
    if size == 1:
        return residuals / (_ONE - vectors.square() @ kept.T).movedim(2, 0)[..., None]
    # For a group with more rows than there are axes, Woodbury's identity gives a smaller system.
    products = vectors.mT @ vectors if size > axes else None
    solved = []
    for own, shares in zip(residuals, kept, strict=True):
        if products is None:
            rest = _ONE * torch.eye(size) - (vectors * shares) @ vectors.mT
            solved.append(torch.linalg.solve_ex(rest, own).result)
        else:
            rest = _ONE * torch.eye(axes) - products * shares
            solved.append(own + (vectors * shares) @ torch.linalg.solve_ex(rest, vectors.mT @ own).result)
    return torch.stack(solved)


def _products(rows: Tensor) -> Tensor:
    """Return ``rows @ rows.T``, working out little more than one triangle."""
    products = rows.new_empty(len(rows), len(rows))
    step = max(len(rows) // 6, 256)
    for start in range(0, len(rows), step):
        block = rows[start : start + step] @ rows[start:].T
        products[start : start + step, start:] = block
        products[start:, start : start + step] = block.T
    return products


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Leave out the directions that rounding alone picks."""
    values, vectors = torch.linalg.eigh(matrix)
    first = min(int((values <= 1e-6 * values[-1]).sum()), len(values) - 1)
    return values[first:].clamp_min(1e-12), vectors[:, first:]
