"""The samples of one step, and their fitness when noise is added to a layer's outputs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from pstl_lightning.search.batches import Batch, tensors_in
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.replay.cache import constant_bytes
from pstl_lightning.search.replay.trace import LAYERS, Call, Trace, run_call
from pstl_lightning.search.subspace.parameterization import Span, weights_at

Answer = tuple[Tensor, Callable[[Tensor], Tensor]]
"""Fitness as (noises, samples), and a function from the outputs' estimated slopes to the coefficients'."""


class PerturbedBatch(Protocol):
    """Samples that are scored together. The network must hold the weights that the spans start from."""

    size: int

    @property
    def bytes(self) -> int:
        """The memory that it holds."""

    def output_shape(self, layer: int) -> tuple[int, ...]:
        """Return the shape of the outputs of ``spans[layer]``."""

    def perturb(self, coefficients: Sequence[Tensor], layer: int, noises: Tensor) -> Answer:
        """Score the samples once for each of ``noises`` on the outputs of ``spans[layer]``."""


class WholeBatch:
    """A batch scored by whole forward passes."""

    def __init__(self, problem: Problem, fitness: Fitness, spans: Sequence[Span], batch: Batch) -> None:
        self._problem, self._fitness, self._spans, self._batch = problem, fitness, spans, batch
        self.size, self.bytes = batch.size, constant_bytes(problem, tensors_in(batch.data))
        self._shapes: list[list[tuple[int, ...]]] = [[] for _ in spans]
        with ExitStack() as stack:
            for span, shapes in zip(spans, self._shapes, strict=True):
                stack.enter_context(span.layer.watched(partial(_note_shape, shapes)))
            fitness(batch)
        self.usable = all(len(shapes) == 1 and _by_sample(shapes[0], self.size) for shapes in self._shapes)
        """Whether each layer ran once, with a row per sample, as it did for the first batch."""

    def output_shape(self, layer: int) -> tuple[int, ...]:
        """Return the shape of a layer's outputs."""
        return self._shapes[layer][0]

    def perturb(self, coefficients: Sequence[Tensor], layer: int, noises: Tensor) -> Answer:
        """Score the samples once for each of ``noises``."""
        weights = weights_at(self._spans, coefficients)
        span, inputs = self._spans[layer], list[Tensor]()
        values = noises.new_zeros(len(noises), self.size)

        def add(given: Tensor, output: Tensor) -> Tensor:
            inputs[:] = [given.clone()]
            noisy: Tensor = output + noise.to(output)
            return noisy

        with self._problem.trying(weights):
            if not len(noises):
                inputs += span.layer.inputs(self._problem, self._batch)
            with span.layer.watched(add):
                for row, noise in zip(values, noises, strict=True):  # noqa: B007
                    row.copy_(self._fitness(self._batch))
        return values, lambda slopes: span.credit(inputs[0], slopes)


def _note_shape(shapes: list[tuple[int, ...]], _: Tensor, output: Tensor) -> None:
    shapes.append(tuple(output.shape))


def _by_sample(shape: tuple[int, ...], size: int) -> bool:
    return len(shape) > 1 and shape[0] == size


def layer_call(trace: Trace, weight: str) -> Call:
    """Return the first linear or convolution call that a weight reaches. Ask :func:`shows_layers` first."""
    return next(call for call in trace.after([trace.parameters[weight]]) if call.name in LAYERS)


def shows_layers(trace: Trace, layers: Sequence[Layer], size: int) -> bool:
    """Tell whether a trace is sound, and has each layer as a call of its own with a row per sample."""

    def shows(weight: str) -> bool:
        reached: set[int] = set()
        for call in trace.after([trace.parameters[weight]]):
            if call.name in LAYERS:
                return call.inputs[0] not in reached and _by_sample(trace.shapes[call.outputs[0]], size)
            reached.update(call.outputs)
        return False

    return trace.obstacle is None and not trace.branches and all(shows(layer.weight) for layer in layers)


class CachedBatch:
    """Samples scored from the end of their trace, all noises at once.

    A linear layer whose input no search changes is not run again: its output is the cached one plus the
    coefficients times the input's cached coordinates.
    """

    def __init__(self, problem: Problem, spans: Sequence[Span], trace: Trace, size: int) -> None:
        self._problem, self._spans, self._result, self.size = problem, spans, trace.result, size
        self._slots = trace.parameters
        self._layers = [layer_call(trace, span.layer.weight) for span in spans]
        self._fixed: dict[int, Tensor] = {}
        """The coordinates of the layers that are not run again."""
        values = dict(trace.leaves)
        for position, (span, call) in enumerate(zip(spans, self._layers, strict=True)):
            if call.name == "linear" and call.inputs[0] in trace.leaves and span.mask is None:
                self._fixed[position] = span.coordinates(values[call.inputs[0]])
                values[call.outputs[0]] = call.evaluate(values.__getitem__)
        self._calls = trace.before([trace.result, *(call.outputs[0] for call in self._layers)], values)
        read = {slot for call in self._calls for slot in call.inputs} | {c.outputs[0] for c in self._layers}
        self._values = {slot: value for slot, value in values.items() if slot in read}
        self._shapes = [trace.shapes[call.outputs[0]][1:] for call in self._layers]
        self._batched = True

    def output_shape(self, layer: int) -> tuple[int, ...]:
        """Return the shape of a layer's outputs."""
        return self.size, *self._shapes[layer]

    @property
    def bytes(self) -> int:
        """The memory that it holds."""
        return constant_bytes(self._problem, [*self._values.values(), *self._fixed.values()])

    def perturb(self, coefficients: Sequence[Tensor], layer: int, noises: Tensor) -> Answer:
        """Score the samples once for each of ``noises``."""
        values = dict(self._values)
        for position, move in enumerate(coefficients):
            span, output = self._spans[position], self._layers[position].outputs[0]
            if position in self._fixed:
                cached = values[output]
                values[output] = cached + (self._fixed[position] @ move).view(cached.shape).to(cached)
            else:
                values |= {self._slots[name]: weight for name, weight in span.weights(move).items()}
        span, call, later = self._spans[layer], self._layers[layer], []
        noisy = {call.outputs[0]}
        for other in self._calls:
            if noisy.isdisjoint(other.inputs):
                run_call(other, values)
            else:
                noisy.update(other.outputs)
                later.append(other)

        def fitness(noise: Tensor) -> Tensor:
            output = values[call.outputs[0]]
            changed = values | {call.outputs[0]: output + noise.to(output.dtype)}
            for other in later:
                run_call(other, changed)
            return changed[self._result].float()

        def credit(slopes: Tensor) -> Tensor:
            if layer in self._fixed:
                return self._fixed[layer].T @ span.layer.output_rows(slopes)
            return span.credit(values[call.inputs[0]], slopes)

        return self._each(fitness, noises), credit

    def _each(self, fitness: Callable[[Tensor], Tensor], noises: Tensor) -> Tensor:
        if not len(noises):
            return noises.new_zeros(0, self.size)
        if self._batched:
            try:
                values: Tensor = torch.vmap(fitness)(noises)
                return values
            except RuntimeError:  # such as on an LSTM
                self._batched = False
        return torch.stack([fitness(noise) for noise in noises])

    def _unperturbed(self) -> Tensor:
        values = dict(self._values)
        for call in self._calls:
            run_call(call, values)
        return values[self._result].float()

    def absorb(self, others: Sequence["CachedBatch"]) -> bool:
        """Take other parts' samples into this one, if that gives each sample the same fitness."""
        parts, alone = [self, *others], (self._values, self._fixed, self.size)
        try:
            expected = torch.cat([part._unperturbed() for part in parts])
            columns = {slot: [part._values[slot] for part in parts] for slot in self._values}
            self._values = {
                slot: torch.cat(column)
                if column[0] is not column[1] and column[0].shape[:1] == (self.size,)
                else column[0]
                for slot, column in columns.items()
            }
            self._fixed = {
                position: torch.cat([part._fixed[position] for part in parts]) for position in self._fixed
            }
            self.size, found = len(expected), self._unperturbed()
            tolerance = 0.05 if any(call.autocast for call in self._calls) else 1e-4
            if found.shape == expected.shape and torch.allclose(found, expected, tolerance, tolerance / 10):
                return True
        except (RuntimeError, ValueError, LookupError, AssertionError):  # sizes were written into the calls
            pass
        self._values, self._fixed, self.size = alone
        return False
