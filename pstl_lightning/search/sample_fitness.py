"""A fitness for each sample, also from code that returns only their mean or sum."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pstl_lightning.search.batches import Batch
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator

_UNCHANGED = {"float", "double", "to", "clone", "detach", "contiguous", "squeeze", "mean", "sum"}
"""What these do to one number leaves it as it is."""
_SIGNS = {"add": (1, 1), "sub": (1, -1), "__rsub__": (-1, 1)}
_WEIGHTED_MEANS = {"cross_entropy", "nll_loss"}
"""These divide by the labels' weights, where other losses divide by a count."""


class _Term(NamedTuple):
    """The mean of ``values``, times ``factor``."""

    values: Tensor | float
    factor: Tensor | float = 1

    def split(self, count: int) -> Tensor | float:
        """Return ``count`` values with the term as their mean, or else the term itself."""
        values = self.values
        if isinstance(values, Tensor):
            values = values if values.is_floating_point() else values.float()
            if values.numel() % count:
                values = values.mean()
            elif values.shape != (count,):
                values = values.reshape(count, -1).mean(1)
        return values if isinstance(self.factor, int) and self.factor == 1 else values * self.factor


class _Reductions(TorchFunctionMode):
    """Notes each single number that is a sum of means, with the values that went into them."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[int, tuple[Tensor, list[_Term]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.ndim == 0 and args and isinstance(args[0], Tensor):
            terms = self._reduced(func, args, kwargs) if args[0].ndim else self._combined(func, args, kwargs)
            if terms:
                self._found[id(result)] = result, terms
        return result

    def _reduced(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[_Term]:
        name = getattr(func, "__name__", "")
        reduction = kwargs.get("reduction", name)
        if reduction not in ("mean", "sum", "batchmean"):
            return []
        unreduced = kwargs | {"reduction": "none"}
        values = func(*args, **unreduced) if "reduction" in kwargs else args[0]
        if reduction != "mean":
            return [_Term(values, prod(values.shape[reduction == "batchmean" :]))]
        if name not in _WEIGHTED_MEANS:
            return [_Term(values)]
        labels = args[1] if len(args) > 1 else kwargs["target"]
        if kwargs.get("weight") is None and not (labels == kwargs.get("ignore_index", -100)).any():
            return [_Term(values)]
        blind = torch.full(args[0].shape, -1.0, dtype=args[0].dtype, device=args[0].device)
        return [_Term(values, func(blind, *args[1:], **kwargs) / func(blind, *args[1:], **unreduced).mean())]

    def _combined(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[_Term]:
        name = getattr(func, "__name__", "")
        name = name if name.startswith("__") else name.removesuffix("_")
        known = [self._terms(operand) for operand in args[:2]]
        if name in _UNCHANGED:
            return known[0]
        if name == "neg":
            return _times(known[0], -1)
        if not any(known) or kwargs or len(args) != 2:
            return []
        if name in _SIGNS:
            operands = zip(known, args, _SIGNS[name], strict=True)
            return [term for terms, given, sign in operands for term in _times(terms or [_Term(given)], sign)]
        if name == "mul":
            return _times(known[0], args[1]) or _times(known[1], args[0])
        return _times(known[0], 1 / args[1]) if name == "div" else []

    def _terms(self, value: Any) -> list[_Term]:
        return self._found[id(value)][1] if id(value) in self._found else []

    def behind(self, value: Tensor) -> list[_Term]:
        """Return the terms whose sum is ``value``. Identity comes first, since it reads no number."""
        alike = (terms for own, terms in self._found.values() if own.tolist() in value.flatten().tolist())
        return self._terms(value) or next(alike, [])


def _times(terms: list[_Term], factor: Tensor | float) -> list[_Term]:
    return [_Term(term.values, term.factor * factor) for term in terms]


class SampleFitness:
    """A problem's fitness as one value per sample. Ask :meth:`objection` before trusting it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def split(self, batch: Batch, count: Callable[[], int] | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the fitness and any values found behind it: one per sample, or else ``count()``."""
        with _Reductions() as reductions:
            value = self._problem.fitness(batch)
        size = count() if count else batch.size
        terms = reductions.behind(value) if value.numel() == 1 and size > 1 else [_Term(value)]
        parts = [term.split(size) for term in terms]
        if not any(isinstance(part, Tensor) and part.ndim for part in parts):
            return value, None
        return value, torch.as_tensor(sum(parts[1:], parts[0])).to(self._problem.device)

    def __call__(self, batch: Batch, count: Callable[[], int] | None = None) -> Tensor:
        """Return each sample's fitness, or ``count()`` values. Failing that, repeat the batch's."""
        value, values = self.split(batch, count)
        return value.float().mean().expand(count() if count else batch.size) if values is None else values

    def exact(self, batch: Batch) -> Tensor:
        """Return values whose mean is the batch's fitness even where that is no plain mean after all."""
        value, values = self.split(batch)
        mean = value.float().mean()
        return mean.expand(batch.size) if values is None else values + (mean - values.float().mean())

    def objection(self, layer: Layer) -> str | None:
        """Return why changes to a layer's outputs cannot be credited to samples, if they cannot."""
        problem, batch = self._problem, self._problem.train.first
        if layer.module is None or layer.output_shape[0] != batch.size:
            return "the last searched layer is not a linear or convolution layer with one row per sample"
        value, before = self.split(batch)
        random = generator(problem.seed, "locality")
        noise = torch.randn(layer.output_shape, generator=random).to(problem.device)
        moved = torch.arange(batch.size, device=problem.device) % 3 == 0
        noise[~moved] = 0
        # Far enough that hard decisions flip too.
        with layer.watched(lambda _, output: output + noise.to(output) * (3 * output.abs().mean() + 1)):
            moved_value, after = self.split(batch)
        if before is None or after is None or not (_is_mean(value, before) and _is_mean(moved_value, after)):
            return "the fitness is not a plain mean over samples"
        if not torch.allclose(after[~moved], before[~moved], rtol=1e-5, atol=1e-7):
            return "one sample's fitness depends on the others"
        return None


def _is_mean(value: Tensor, values: Tensor) -> bool:
    """Tell whether ``value`` is the mean of ``values``, within their precision."""
    rounding = max(1e-4, 2 * torch.finfo(values.dtype).eps)
    return torch.allclose(values.float().mean(), value.float().mean(), rtol=rounding)
