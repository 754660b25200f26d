"""The one pass through the network: each sample's features, and its fitness as a function of the outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from typing import Any

import torch
from torch import Tensor

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.networks.taps import Reading, Site
from pstl_lightning.search.batches import Batch, Batches, tensors_in
from pstl_lightning.search.head import Bypass, Head, OfOutputs, Result
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.replay.cache import by_sample
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.readout.head_fitness import HeadFitness

_MOST_SIDE, _MOST_VALUES = 4096, 2**28
"""The solver costs the cube of the rows or the columns, whichever are fewer, and holds every value."""


class Unsolvable(Exception):
    """The fitness is not a sum over samples of some function of the head's outputs. The message says why."""


@dataclass(frozen=True)
class Seen:
    """What a pass showed of some data. Its copies lie one after another."""

    features: Tensor
    given: Tensor | None
    """The network's own outputs, unless the head gives a sample several rows."""
    values: Tensor
    """The fitness of each sample of copy 0 under the network's own weights."""
    fitness: HeadFitness


class SinglePass:
    """Tries the fitness and the taps on one batch, and then reads data.

    Raises:
        Unsolvable: If the fitness does not suit.
        InputError: If the network's taps do not.
    """

    def __init__(self, problem: Problem, head: Head, copies: int) -> None:
        self._problem, self._head, self.bypass = problem, head, Bypass(problem, head)
        sizable = [batch for batch in problem.train.kept if batch.size > 3]
        for batch in [
            *sorted(sizable, key=lambda batch: batch.size)[:1],
            *problem.train.kept[:3],
            problem.train.first,
        ]:
            with self._reading() as reading, self._returned() as returned:
                self._result: Result = SampleFitness(problem).exact
                function, value, own = head.trace(self._result, batch, problem.device)
            if value.isfinite().any():
                break
        else:
            problem.require_fitness(batch)
        self._check(batch, reading, own, returned)
        self.is_flat, self._sample = own[0].ndim == 2, batch
        if function is None:
            # Looking for the values behind a mean can itself read a number.
            plain: Result = lambda batch: by_sample(problem.fitness(batch), batch)  # noqa: E731
            if function := head.trace(plain, batch, problem.device)[0]:
                self._result = plain
        trial = self._trial(batch)
        self.bypass.room = problem.budget.left
        with self.bypass.remembering(batch), head.giving(trial), self.bypass.learning():
            self._expected = self._result(batch)
        self._traceable = problem.incremental and function is not None and self._matches(function)
        if self._traceable:
            own_bytes = sum(tensor.nbytes for tensor in problem.network.parameters())
            self.bypass.room = min(self.bypass.room, max(own_bytes, 2**25))
        else:
            with self.bypass.remembering(batch):
                self._result(batch)
            self.check_bypass()
            function = self.bypass.function(self._result, batch)
        assert function is not None
        self._per_sample = _is_per_sample(function, trial)
        self._unmasked = reading.unmasked
        self.columns = self._choose_columns(self._independent(batch, reading), copies * problem.train.samples)
        """The columns that are read of each tap, by the tap's number."""

    def check_bypass(self) -> None:
        """Stop skipping modules if that changes the fitness."""
        with suppress(Exception):  # Users' code may need what a skipped module leaves behind.
            if self._matches(self.bypass.function(self._result, self._sample)):
                return
        self.bypass.forget()

    def read(self, batches: Batches, copies: int) -> Seen:
        """Run this rank's share of some copies. One whose samples do not match copy 0's is left out."""
        problem, head, samples = self._problem, self._head, batches.samples
        widths = [len(columns) for columns in self.columns.values()]
        spans = [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]
        features, given = (
            torch.zeros(copies * samples, sum(widths)),
            torch.zeros(copies * samples, head.outputs),
        )
        values, trials, unsteady = (
            torch.zeros(copies, samples),
            torch.zeros(samples, head.outputs),
            torch.zeros(len(spans)),
        )
        fitness, what = HeadFitness(problem, self._per_sample), "Reading the data"
        every = self._placed(batches, copies)
        for turn, (batch, rows) in enumerate(
            tracked(every, what, copies * batches.count, problem.ranks.is_first)
        ):
            if not batch.copy:
                trials[rows] = self._trial(batch).cpu()
            if (batch.index if not batch.copy else turn) % problem.ranks.size != problem.ranks.rank:
                continue
            with self._reading() as reading:
                if batch.copy:
                    with head.giving(trials[rows].to(problem.device)) as own:
                        value = self._result(batch)
                else:
                    function, value, own = self._first_copy(batch)
                    fitness.functions.append((rows, function))
            if len(own) != 1 or len(own[0]) != batch.size:  # Such as another task's batch.
                values[batch.copy, rows] = torch.nan
                continue
            values[batch.copy, rows] = value.float().cpu()
            rows = slice(rows.start + batch.copy * samples, rows.stop + batch.copy * samples)
            if self.is_flat:
                given[rows] = own[0].float().cpu()
            for position, ((tap, columns), span) in enumerate(zip(self.columns.items(), spans, strict=True)):
                if tap in reading.features and reading.unmasked[tap] == self._unmasked[tap]:
                    found = reading.features[tap]
                    features[rows, span] = found if len(columns) == found.shape[1] else found[:, columns]
                else:  # Its positions vary with no mask, so some may be padding.
                    unsteady[position] = 1
        features, given, values, unsteady = (
            problem.ranks.summed(tensor) for tensor in (features, given, values, unsteady)
        )
        for span, flag in zip(spans, unsteady, strict=True):
            if flag and batches is problem.train:
                features[:, span] = 0
        if copies > 1:
            alike = values[1:].isclose(fitness.score(trials[None]), rtol=1e-3, atol=1e-6) | values[0].isnan()
            copies = 1 + int(alike.all(1).cumprod(0).sum())
        return Seen(
            features[: copies * samples],
            given[: copies * samples] if self.is_flat else None,
            values[0],
            fitness,
        )

    def _placed(self, batches: Batches, copies: int) -> Iterator[tuple[Batch, slice]]:
        """Yield each batch with its rows in its copy."""
        for copy in range(copies):
            start = 0
            stream: Iterable[Batch] = self._problem.data.augmented(copy) if copy else batches
            for batch in stream:
                if batches.sizes[batch.index] != batch.size:
                    return
                yield batch, slice(start, start := start + batch.size)

    def _first_copy(self, batch: Batch) -> tuple[OfOutputs, Tensor, list[Tensor]]:
        with self.bypass.remembering(batch):
            function, value, own = self._head.trace(self._result, batch, self._problem.device)
        if len(own) != 1 or len(own[0]) != batch.size:
            return lambda outputs: torch.full_like(outputs[..., 0], torch.nan), value, own
        return (
            function if function and self._traceable else self.bypass.function(self._result, batch),
            value,
            own,
        )

    def _trial(self, batch: Batch) -> Tensor:
        random = generator(self._problem.seed, "trial", batch.index)
        return torch.randn(batch.size, self._head.outputs, generator=random).to(self._problem.device)

    def _matches(self, function: OfOutputs) -> bool:
        found = function(self._trial(self._sample)[None])[0].float()
        return found.allclose(self._expected.float(), rtol=1e-3, atol=1e-6, equal_nan=True)

    @contextmanager
    def _reading(self) -> Iterator[Reading]:
        if self._head.taps:
            with self._head.taps.reading() as reading:
                yield reading
            return
        reading = Reading(unmasked={Site(0, 0): 0})

        def note(_: Any, args: Any, kwargs: Any) -> None:
            reading.features[Site(0, 0)] = (*args, *kwargs.values())[0].float().clone()

        with self._head.layer.register_forward_pre_hook(note, with_kwargs=True):
            yield reading

    @contextmanager
    def _returned(self) -> Iterator[list[torch.Size]]:
        shapes: list[torch.Size] = []
        network = self._head.taps.network if self._head.taps else self._head.layer
        with network.register_forward_hook(
            lambda _, __, output: shapes.extend(t.shape for t in tensors_in(output))
        ):
            yield shapes

    def _check(self, batch: Batch, reading: Reading, own: list[Tensor], returned: list[torch.Size]) -> None:
        taps = self._head.taps
        if len(own) != 1:
            why = f"the head runs {len(own)} times in a step, not once"
        elif len(own[0]) != batch.size or (own[0].ndim > 2 and own[0].shape in returned):
            why = f"the head gives {tuple(own[0].shape)} for {batch.size} samples, not one row for each"
        elif reading.late:
            why = f"{reading.late[-1]} runs after the head"
        else:
            return
        if taps is None:
            raise Unsolvable(why)
        raise InputError(
            f"The taps on {type(taps.network).__name__} cannot be searched: {why}. The head is taken to be "
            f"{taps.head_name!r}. Name another with add_taps(head=...), or leave add_taps out."
        )

    def _independent(self, batch: Batch, reading: Reading) -> dict[Site, Tensor]:
        """Return the taps that give two samples the same features without the rest of their batch."""
        if self._head.taps is None or batch.size < 4:
            return reading.features
        with self._reading() as alone, suppress(Exception):  # Users' code may need a whole batch.
            self._problem.fitness(batch.head(2))
        if not alone.head_calls or len(next(reversed(alone.features.values()), ())) != 2:
            return reading.features
        # Wide enough for int8, whose scales depend on the batch.
        return {
            tap: found
            for tap, found in reading.features.items()
            if tap in alone.features
            and alone.unmasked[tap] == reading.unmasked[tap]
            and (alone.features[tap] - found[:2]).norm() <= 0.75 * found.std(0).norm()
        }

    def _choose_columns(self, features: dict[Site, Tensor], rows: int) -> dict[Site, Tensor]:
        """Take every column, or with very much data the last features and a random share of the others."""
        taps = self._head.taps
        final = {tap for tap in features if taps is None or taps.is_final(tap)}
        if not final:
            raise Unsolvable("the head's inputs depend on the other samples of the batch, or on padding")
        most = _MOST_VALUES // rows if rows <= _MOST_SIDE else min(_MOST_SIDE, _MOST_VALUES // (2 * rows))
        last, total = (sum(features[tap].shape[1] for tap in some) for some in (final, features))
        share, random = max(most - last, 0) / max(total - last, 1), generator(self._problem.seed, "columns")
        columns = {}
        for tap in sorted(features, key=final.__contains__):
            width = features[tap].shape[1]
            if tap in final or share >= 1:
                columns[tap] = torch.arange(width)
            elif share:
                columns[tap] = torch.randperm(width, generator=random)[: ceil(share * width)].sort().values
        return columns


def _is_per_sample(function: OfOutputs, trial: Tensor) -> bool:
    """Tell whether each sample has a value of its own. A batch's one number must at least be their sum."""
    moved = (torch.arange(len(trial), device=trial.device) % 2 == 0)[:, None]
    others = [trial, -3 * trial, trial.where(moved, -3 * trial), (-3 * trial).where(moved, trial)]
    values = function(torch.stack(others)).double().nan_to_num(0, 0, 0)
    if values[2].allclose(values[0].where(moved[:, 0], values[1]), rtol=1e-4, atol=1e-7):
        return True
    first, second, mixed, other = values.mean(1)
    if not (first + second - mixed - other).abs() <= 1e-3 * (first.abs() + second.abs()):
        raise Unsolvable("the fitness is not a sum over samples")
    return False
