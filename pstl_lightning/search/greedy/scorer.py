"""Scoring a generation's mutations: from cached activations where that is safe, else by whole passes."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pstl_lightning.messages import tracked
from pstl_lightning.search.batches import Batch, tensors_in
from pstl_lightning.search.greedy.activation_cache import ActivationCache, never_negative, worth_keeping
from pstl_lightning.search.greedy.mutation import Mutation
from pstl_lightning.search.greedy.ordering import can_regroup, regrouped
from pstl_lightning.search.problem import Problem, total
from pstl_lightning.search.replay.cache import constant_bytes
from pstl_lightning.search.replay.recorder import Tracer
from pstl_lightning.search.replay.trace import Diverged, Trace

log = logging.getLogger(__name__)


class Scorer:
    """Scores mutations of the weights that the network holds, on all the training data, in ``order``."""

    def __init__(self, problem: Problem, layers: Sequence[str], order: Tensor | None = None) -> None:
        self._problem = problem
        self._tracer = Tracer(problem, problem.fitness, layers)
        self._caches: dict[int, ActivationCache] = {}
        self._room = problem.budget.left
        self._batches: Iterable[Batch] = problem.train
        self._count = problem.train.count
        if order is not None and len(order) == problem.train.samples and can_regroup(problem):
            self._batches = regrouped(problem.train.kept, order)
            self._count = len(self._batches)
            self._room -= constant_bytes(problem, tensors_in([batch.data for batch in self._batches]))
        self.obstacle: str | None = None
        """Why candidates need whole forward passes, if they do."""
        self._tracing = problem.incremental
        self._signs: dict[int, bool] = {}
        """For each batch traced, whether its fitness cannot be negative."""

    def changed(self, mutation: Mutation) -> None:
        """Note that the network has taken a mutation."""
        for cache in self._caches.values():
            cache.invalidate(mutation.tensor, mutation.filter)

    def score(self, mutations: Sequence[Mutation], bar: float = math.inf) -> list[float]:
        """Return each mutation's fitness. For one that cannot get below ``bar``, it may be a lower bound."""
        problem = self._problem
        mine = mutations[problem.ranks.share(len(mutations))]
        mutated = [
            m.apply(problem.parameters[m.tensor], problem.parameters.masks.get(m.tensor)) for m in mine
        ]
        zero = total(torch.zeros((), device=problem.device), problem.train.first)
        totals, running = zero.repeat(len(mine)), list(range(len(mine)))
        # Reading a partial sum would make a GPU wait, which costs more than it saves.
        dropping = problem.device.type == "cpu" and sum(self._signs.values()) == self._count
        for batch in tracked(self._batches if mine else (), "Scoring", self._count, problem.ranks.is_first):
            cache = self._cache(batch)
            for position in running:
                totals[position] += total(
                    self._fitness(cache, batch, mine[position], mutated[position]), batch
                )
            if dropping:
                partial = totals.tolist()
                running = [at for at in running if partial[at] / problem.train.samples < bar]
            if not running:
                break
        scores: list[float] = problem.ranks.gather(totals / problem.train.samples, len(mutations)).tolist()
        return scores

    def _fitness(
        self, cache: ActivationCache | None, batch: Batch, mutation: Mutation, mutated: Tensor
    ) -> Tensor:
        if mutation.tensor in self._problem.parameters.masks:  # the one value then reaches only some weights
            mutation = replace(mutation, draws="weight")
        if cache is not None:
            try:
                return cache.fitness(mutation, mutated)
            except Diverged:
                pass
        with self._problem.trying({mutation.tensor: mutated}):
            return self._problem.fitness(batch)

    def _cache(self, batch: Batch) -> ActivationCache | None:
        """Return a batch's current activations. Past the budget they last for one generation."""
        if batch.index in self._caches:
            try:
                self._caches[batch.index].update()
                return self._caches[batch.index]
            except Diverged:
                return self._record(batch)
        return self._record(batch) if self._tracing else None

    def _record(self, batch: Batch) -> ActivationCache | None:
        trace = self._tracer(batch)
        had_room = self._caches.pop(batch.index, None) is not None
        self._signs[batch.index] = trace.obstacle is None and never_negative(trace)
        if trace.obstacle is not None:
            self._tracing, self.obstacle = False, trace.obstacle
            log.info("Scoring candidates by whole forward passes, because %s.", trace.obstacle)
            return None
        keep, size = self._choose(trace, batch)
        cache = ActivationCache(trace, keep)
        try:
            cache.update()
        except Diverged:  # it branched on state that the traced call itself changed, such as a metric's
            return None
        if had_room or size <= self._room:
            self._room -= 0 if had_room else size
            self._caches[batch.index] = cache
        return cache

    def _choose(self, trace: Trace, batch: Batch) -> tuple[list[int], int]:
        """Return the slots to keep for a batch and the bytes that they and the trace take.

        Where its fair share of the budget would hold most of the slots, every batch gets those. With far
        more data it is faster to keep all the slots of the first batches, where most candidates are dropped.
        """
        size = constant_bytes(self._problem, trace.leaves.values())
        slots = worth_keeping(trace)
        wanted = size + sum(trace.sizes[slot] for slot in slots)
        share = self._problem.budget.left * batch.size / self._problem.train.samples
        limit = share if wanted <= 2 * share else self._problem.budget.left
        keep = []
        for slot in slots:
            if size + trace.sizes[slot] <= limit:
                size += trace.sizes[slot]
                keep.append(slot)
        return keep, size
