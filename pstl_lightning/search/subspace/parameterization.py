"""The few coefficients by which a layer may move away from the weights that it starts with."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.subspace.basis import REACH, directions

_FEW_WEIGHTS = 4096


class Parameterization(Protocol):
    """A map from coefficients to a layer's weights. Zeros leave the layer as it starts."""

    shape: tuple[int, ...]
    unit: float
    """The change of the layer's outputs that counts as large."""

    def weights(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Return the layer's parameters."""


class Span:
    """Moves a linear or convolution layer along the directions of its inputs; the last row moves its bias."""

    def __init__(
        self,
        problem: Problem,
        layer: Layer,
        basis: Tensor,
        mean: Tensor,
        unit: float = 1.0,
        temperature: float = 0.0,
    ) -> None:
        self.temperature = temperature
        self.layer, self.basis, self.mean, self.unit = layer, basis, mean, unit
        self._start = problem.parameters.copies(layer.names)
        mask = problem.parameters.masks.get(layer.weight)
        self.mask = None if mask is None else mask.flatten(1)
        self.shape: tuple[int, ...] = (basis.shape[1] + 1, len(self._start[layer.weight]))

    @classmethod
    def of(cls, problem: Problem, layer: Layer, rows: Tensor, most: int, whiten: bool = True) -> "Span":
        """Find directions in input ``rows``, which are centred in place if the bias can follow."""
        mean = rows.mean(0).nan_to_num(0, 0, 0) * (layer.bias is not None)
        random = generator(problem.seed, "directions", layer.label)
        basis = directions(rows.sub_(mean), layer.grid, most, whiten, random)
        return cls(problem, layer, problem.ranks.same(basis), problem.ranks.same(mean))

    def coordinates(self, inputs: Tensor) -> Tensor:
        """Return the rows that, times the coefficients, give the change of an unmasked layer's outputs."""
        centred = self.layer.input_rows(inputs) - self.mean
        return F.pad(centred @ self.basis, (0, 1), value=float(self.layer.bias is not None))

    def change(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Return what the coefficients add to each parameter."""
        change = coefficients[:-1].T @ self.basis.T  # (filters, weights per filter)
        change = change if self.mask is None else change * self.mask
        changes = {self.layer.weight: change.view(self._start[self.layer.weight].shape)}
        return changes | ({self.layer.bias: coefficients[-1] - change @ self.mean} if self.layer.bias else {})

    def weights(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Return the layer's parameters."""
        return _added(self._start, self.change(coefficients))

    def credit(self, inputs: Tensor, slopes: Tensor) -> Tensor:
        """Project the slopes that noise measured at the outputs onto the coefficients."""
        slopes = self.layer.output_rows(slopes)
        by_weight = slopes.T @ (self.layer.input_rows(inputs) - self.mean)
        by_weight = by_weight if self.mask is None else by_weight * self.mask
        return torch.cat(
            [(by_weight @ self.basis).T, slopes.sum(0, keepdim=True) * (self.layer.bias is not None)]
        )


class Entries:
    """Moves any tensor and its bias: every weight of a small one, a gain per row of a large one."""

    unit = 1.0

    def __init__(self, problem: Problem, layer: Layer) -> None:
        self._start = problem.parameters.copies(layer.names)
        weight = self._start[layer.weight].float()
        size = float(weight.square().mean().sqrt()) or (weight[0].numel() if weight.ndim else 1) ** -0.5
        self._scales: dict[str, Tensor | float] = {}
        self._shapes: dict[str, torch.Size] = {}
        for name, tensor in self._start.items():
            by_row = tensor.numel() > _FEW_WEIGHTS and tensor.ndim > 1 and bool(tensor.any())
            self._scales[name] = REACH * (tensor.float() if by_row else size)
            self._shapes[name] = (
                torch.Size([len(tensor), *[1] * (tensor.ndim - 1)]) if by_row else tensor.shape
            )
        self.shape: tuple[int, ...] = (sum(shape.numel() for shape in self._shapes.values()),)

    def weights(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Return the layer's parameters."""
        parts = coefficients.split([shape.numel() for shape in self._shapes.values()])
        changes = {
            name: part.view(shape) * self._scales[name]
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        return _added(self._start, changes)


def _added(start: Mapping[str, Tensor], changes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: (start[name] + change).to(start[name].dtype) for name, change in changes.items()}


def weights_at(moves: Sequence[Parameterization], coefficients: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the parameters of several layers."""
    layers = (move.weights(values) for move, values in zip(moves, coefficients, strict=True))
    return {name: tensor for weights in layers for name, tensor in weights.items()}
