"""A fixed sparse matrix, whose products and their gradients are both fast."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Rows = tuple[Tensor, Tensor, Tensor]
"""Each entry's column and value, row by row, and where each row starts."""


class SparseMatrix:
    """It keeps its transpose too, which torch's own sparse tensors would sort anew for every gradient."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        self._rows = _by_row(rows, columns, values, shape[0])
        self._columns = _by_row(columns, rows, values, shape[1])

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Multiply by ``dense``, which is (columns, ...)."""
        product: Tensor = _Product.apply(dense.flatten(1), self._rows, self._columns)
        return product.view(len(product), *dense.shape[1:])


def _by_row(rows: Tensor, columns: Tensor, values: Tensor, count: int) -> Rows:
    order, sizes = rows.argsort(stable=True), torch.bincount(rows, minlength=count)
    return columns[order], values[order], sizes.cumsum(0) - sizes


def _multiply(matrix: Rows, dense: Tensor) -> Tensor:
    columns, values, starts = matrix
    weights = values.to(dense.dtype)
    return F.embedding_bag(
        columns, dense.detach().contiguous(), starts, mode="sum", per_sample_weights=weights
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dense: Tensor, rows: Rows, columns: Rows) -> Tensor:
        context.transposed = columns
        return _multiply(rows, dense)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(context.transposed, gradient), None, None
