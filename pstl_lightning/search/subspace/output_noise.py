"""Slopes from credit per sample: noise on a layer's outputs, judged sample by sample."""

from collections.abc import Iterator
from itertools import chain, islice
from math import ceil, prod

import torch
from torch import Tensor

from pstl_lightning.messages import tracked
from pstl_lightning.search.batches import STEP_SAMPLES, Batch, grouped, release_freed_memory
from pstl_lightning.search.layers import Layer, names_of
from pstl_lightning.search.problem import Fitness, Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.recorder import Tracer
from pstl_lightning.search.replay.trace import Trace
from pstl_lightning.search.subspace.parameterization import Span
from pstl_lightning.search.subspace.perturbed_batch import (
    CachedBatch,
    PerturbedBatch,
    WholeBatch,
    layer_call,
    shows_layers,
)
from pstl_lightning.seeding import derive_seed

_STEP_OUTPUTS = 2**18
_SEEN_SAMPLES, _SEEN_VALUES = 4096, 2**24
"""How many samples and input values, at most, decide the layers' directions."""
_HIDDEN_NOISE, _LAST_NOISE = 0.3, 0.5


class OutputNoise:
    """Measures how each sample's outputs should move. The network must hold the spans' starting weights."""

    def __init__(
        self, problem: Problem, fitness: Fitness, layers: list[Layer], samples: int, pairs: int
    ) -> None:
        self._problem, self._fitness, self._layers, self._pairs = problem, fitness, layers, pairs
        self._tracer = Tracer(problem, fitness, names_of(layers))
        self._copies = ceil(samples / problem.train.samples) if problem.data.is_augmented() else 1
        widest = max(prod(layer.output_shape[1:]) for layer in layers)
        self._samples = min(STEP_SAMPLES, ceil(_STEP_OUTPUTS / widest))
        self._traces: dict[tuple[int, int], Trace | None] = {}
        self._spans: list[Span] = []
        self._kept: list[list[PerturbedBatch]] = []
        self._count = 0
        self._noise = torch.empty(0)

    def _groups(self) -> Iterator[list[Batch]]:
        copies = map(self._problem.data.augmented, range(self._copies))
        for group in grouped(chain.from_iterable(copies), self._samples):
            yield group
            release_freed_memory()

    def _trace(self, batch: Batch) -> Trace | None:
        trace = self._tracer(batch) if self._problem.incremental and not self._tracer.failed else None
        return trace if trace and shows_layers(trace, self._layers, batch.size) else None

    def inputs(self) -> list[Tensor]:
        """Return a sample of each layer's input rows, from which to find its directions."""
        rows: list[list[Tensor]] = [[] for _ in self._layers]
        random, held = generator(self._problem.seed, "rows"), 0
        for batch in chain.from_iterable(self._groups()):
            trace = self._traces[batch.copy, batch.index] = self._trace(batch)
            for layer, seen in zip(self._layers, rows, strict=True):
                if trace is None:
                    inputs = layer.inputs(self._problem, batch)
                else:
                    slot = layer_call(trace, layer.weight).inputs[0]
                    inputs = [trace.replay(trace.before([slot]), {}, [slot])[slot]]
                seen += [layer.some_rows(given, 8 * batch.size, random) for given in inputs]
                held += sum(given.numel() for given in inputs)
            if held >= _SEEN_VALUES or len(self._traces) * batch.size >= _SEEN_SAMPLES:
                break
        return [torch.cat(seen) for seen in rows]

    def prepare(self, spans: list[Span]) -> None:
        """Cache the groups of samples that the budget allows."""
        self._spans = spans
        total = ceil(self._copies * self._problem.train.samples / self._samples)
        for group in tracked(self._groups(), "Caching features", total, self._problem.ranks.is_first):
            if len(self._kept) == self._count:
                parts = self._parts(group)
                if self._problem.budget.take(sum(part.bytes for part in parts)):
                    self._kept.append(parts)
            self._count += 1
        self._traces.clear()

    def _parts(self, group: list[Batch]) -> list[PerturbedBatch]:
        parts: list[PerturbedBatch] = []
        for batch in group:
            trace = self._traces.pop((batch.copy, batch.index), None) or self._trace(batch)
            if trace is not None:
                parts.append(CachedBatch(self._problem, self._spans, trace, batch.size))
            elif (whole := WholeBatch(self._problem, self._fitness, self._spans, batch)).usable:
                parts.append(whole)
        cached = [part for part in parts if isinstance(part, CachedBatch)]
        return [cached[0]] if 1 < len(cached) == len(parts) and cached[0].absorb(cached[1:]) else parts

    def groups(self, first: int) -> Iterator[list[PerturbedBatch]]:
        """Yield the samples of step ``first`` and those after it, round and round."""
        start = first % self._count
        while True:
            yield from self._kept[start:]
            if len(self._kept) < self._count:
                yield from map(self._parts, islice(self._groups(), max(start, len(self._kept)), None))
            start = 0

    def slopes(self, parts: list[PerturbedBatch], coefficients: list[Tensor], step: int) -> list[Tensor]:
        """Return the mean fitness's slopes along each span's coefficients, from mirrored noises."""
        if not parts:
            return [torch.zeros_like(values) for values in coefficients]
        ranks, slopes = self._problem.ranks, []
        for position, span in enumerate(self._spans):
            size = span.unit * (_LAST_NOISE if position == len(self._spans) - 1 else _HIDDEN_NOISE)
            offset, credits, differences = derive_seed(self._problem.seed, "noise", step, position), [], []
            noises = []
            for part in parts:
                shape = part.output_shape(position)
                noise = self._draw(offset, shape)
                offset += noise.numel()
                mine = noise[:, ranks.share(self._pairs)].movedim(1, 0)
                mirrored = mine.new_empty(2, *mine.shape)
                for sign, half in zip((1, -1), mirrored, strict=True):
                    torch.mul(mine, sign * size, out=half)
                values, credit = part.perturb(coefficients, position, mirrored.flatten(0, 1))
                differences.append(values[: len(mine)] - values[len(mine) :])
                noises.append(noise)
                credits.append(credit)
            gathered = ranks.gather(torch.cat(differences, 1), self._pairs).nan_to_num(0, 0, 0)
            shares = gathered.T.split([part.size for part in parts])  # (samples, pairs) each
            measured = (
                credit((share[:, None] @ noise.flatten(2)).view(len(noise), *noise.shape[2:]))
                for credit, share, noise in zip(credits, shares, noises, strict=True)
            )
            # Over the groups' mean size, so that a sample in a short last group weighs as any other does.
            samples = self._problem.train.samples * self._copies / self._count
            slopes.append(torch.stack(list(measured)).sum(0) / (2 * size * self._pairs * samples))
        return slopes

    def _draw(self, offset: int, shape: tuple[int, ...]) -> Tensor:
        """Return noise as (samples, pairs, ...): a run of a fixed pool, far cheaper than drawing."""
        pool, count = 2**20 + 7, self._pairs * prod(shape)
        if len(self._noise) < pool + count:
            drawn = torch.randn(pool, generator=generator(self._problem.seed, "pool")).to(
                self._problem.device
            )
            self._noise = drawn.repeat(2 + count // pool)
        return self._noise[offset % pool :][:count].view(shape[0], self._pairs, *shape[1:])
