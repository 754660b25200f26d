"""Slopes from one number per candidate: noise on the coefficients themselves (Salimans et al. 2017)."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from pstl_lightning.search.batches import STEP_SAMPLES, Batch, grouped
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.cache import ReplayCache
from pstl_lightning.search.subspace.parameterization import Parameterization, weights_at

_NOISE = 0.1


class WeightNoise:
    """Compares mirrored pairs of candidates on the same samples."""

    def __init__(
        self, problem: Problem, moves: Sequence[Parameterization], replays: ReplayCache, pairs: int
    ) -> None:
        self._problem, self._moves, self._replays, self._pairs = problem, moves, replays, pairs
        self._count = sum(1 for _ in grouped(problem.train, STEP_SAMPLES))

    def groups(self, first: int) -> Iterator[list[Batch]]:
        """Yield the samples of step ``first`` and those after it, round and round."""
        yield from islice(grouped(self._problem.train, STEP_SAMPLES), first % self._count, None)
        while True:
            yield from grouped(self._problem.train, STEP_SAMPLES)

    def slopes(self, batches: list[Batch], coefficients: list[Tensor], step: int) -> list[Tensor]:
        """Return each move's slopes."""
        problem, random = self._problem, generator(self._problem.seed, "weight noise", step)
        noises = [
            torch.randn(self._pairs, *move.shape, generator=random).to(problem.device) for move in self._moves
        ]

        def candidate(index: int) -> dict[str, Tensor]:
            pair, sign = index // 2, 1 - 2 * (index % 2)
            shifts = (
                sign * _NOISE * move.unit * noise[pair]
                for move, noise in zip(self._moves, noises, strict=True)
            )
            return weights_at(self._moves, list(map(torch.add, coefficients, shifts)))

        values = self._replays.per_candidate(batches, candidate, 2 * self._pairs).sum(1)
        differences = (values[0::2] - values[1::2]).nan_to_num(0, 0, 0)
        return [torch.tensordot(differences, noise, 1) for noise in noises]
