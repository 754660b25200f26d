"""A fitness for each sample, also from code that returns only their mean."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pstl_lightning.search.batches import Batch
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator

_AFFINE = {"neg", "add", "sub", "__rsub__", "mul", "div"}
"""With a plain number, these turn a mean into another mean."""


class _Means(TorchFunctionMode):
    """Notes each mean over a whole tensor, with the values that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.ndim == 0 and args:
            if kwargs.get("reduction") == "mean":
                self.found.append((result, func(*args, **kwargs | {"reduction": "none"})))
            elif name == "mean":
                self.found.append((result, args[0]))
            elif name in _AFFINE and all(isinstance(other, int | float) for other in args[1:]):
                self.found += [
                    (result, func(v, *args[1:], **kwargs)) for mean, v in self.found if mean is args[0]
                ]
        return result

    def behind(self, value: Tensor) -> Tensor | None:
        """Return the values whose mean is ``value``. Identity comes first, since it reads no number."""
        same = [values for mean, values in self.found if mean is value]
        same = same or [values for mean, values in self.found if mean.tolist() in value.flatten().tolist()]
        return same[0] if same else None


class SampleFitness:
    """A problem's fitness as one value per sample. Ask :meth:`objection` before trusting it."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def _both(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        with _Means() as means:
            value = self._problem.fitness(batch)
        values = means.behind(value) if value.numel() == 1 and batch.size > 1 else value
        if values is None or values.numel() % batch.size:
            return value, None
        values = (values if values.is_floating_point() else values.float()).to(self._problem.device)
        return value, values if values.shape == (batch.size,) else values.reshape(batch.size, -1).mean(1)

    def __call__(self, batch: Batch) -> Tensor:
        """Return each sample's fitness."""
        value, values = self._both(batch)
        return value.float().mean().expand(batch.size) if values is None else values

    def exact(self, batch: Batch) -> Tensor:
        """Return values whose mean is the batch's fitness even where that is no plain mean after all."""
        value, values = self._both(batch)
        mean = value.float().mean()
        return mean.expand(batch.size) if values is None else values + (mean - values.float().mean())

    def objection(self, layer: Layer) -> str | None:
        """Return why changes to a layer's outputs cannot be credited to samples, if they cannot."""
        problem, batch = self._problem, self._problem.train.first
        if layer.module is None or layer.output_shape[0] != batch.size:
            return "the last searched layer is not a linear or convolution layer with one row per sample"
        value, before = self._both(batch)
        noise = torch.randn(layer.output_shape, generator=generator(problem.seed, "locality")).to(
            problem.device
        )
        moved = torch.arange(batch.size, device=problem.device) % 3 == 0
        noise[~moved] = 0
        # Far enough that hard decisions flip too.
        with layer.watched(lambda _, output: output + noise.to(output) * (3 * output.abs().mean() + 1)):
            moved_value, after = self._both(batch)
        if before is None or after is None or not (_is_mean(value, before) and _is_mean(moved_value, after)):
            return "the fitness is not a plain mean over samples"
        if not torch.allclose(after[~moved], before[~moved], rtol=1e-5, atol=1e-7):
            return "one sample's fitness depends on the others"
        return None


def _is_mean(value: Tensor, values: Tensor) -> bool:
    rounding = max(1e-4, 2 * torch.finfo(values.dtype).eps)
    return torch.allclose(values.float().mean(), value.float().mean(), rtol=rounding)
