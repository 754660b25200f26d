"""The one pass through the network: each row's features, and its fitness as a function of the outputs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pstl_lightning.errors import cause_of, is_out_of_memory
from pstl_lightning.messages import tracked
from pstl_lightning.networks.taps.extraction import Columns, inputs_that_count
from pstl_lightning.readout import Targets
from pstl_lightning.search.batches import Batch, Batches, release_freed_memory
from pstl_lightning.search.head import Head
from pstl_lightning.search.head_replay import Replay
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.readout.head_fitness import HeadFitness, Part, is_separable
from pstl_lightning.search.readout.rehearsal import Rehearsal
from pstl_lightning.search.sample_fitness import SampleFitness


@dataclass(frozen=True)
class Seen:
    """What a pass showed of some data. Augmented copies lie one after another."""

    features: Tensor
    """(copies x rows, columns)"""
    given: Tensor | None
    """The network's own outputs for the same rows, unless it pools the head's."""
    values: Tensor
    """(samples,): the fitness under the network's own weights."""
    fitness: HeadFitness
    targets: Targets | None
    """What the module says of each row."""
    pooled_inputs: Tensor | None
    """Where the network pools the head's outputs, the head's inputs pooled likewise: (rows, channels)."""


@dataclass(frozen=True)
class _Piece:
    """The same for one batch, on the CPU, so that it can travel between ranks."""

    part: Part
    values: Tensor
    """For an augmented copy, the fitness at trial outputs, which shows whether it kept the labels."""
    features: Tensor
    given: Tensor
    unsteady: Tensor
    """(columns,): those pooled with no mask over a varying number of positions, which may be padding."""
    targets: Targets | None = None
    pooled_inputs: Tensor | None = None


class SinglePass:
    """Reads data in the way that a rehearsal found. Ranks share the batches, and each gets all features."""

    def __init__(self, problem: Problem, head: Head, rehearsal: Rehearsal, columns: Columns) -> None:
        self._problem = problem
        self._head = head
        self._rehearsal = rehearsal
        self._columns = columns

    def read(self, batches: Batches, copies: int = 1) -> Seen:
        """Read the data and ``copies - 1`` augmented copies. One that changes the labels is left out."""
        ranks = self._problem.ranks
        mine: dict[tuple[int, int], _Piece] = {}
        every = tracked(
            self._copies(batches, copies), "Reading the data", copies * batches.count, ranks.is_first
        )
        for turn, batch in enumerate(every):
            if (turn if batch.copy else batch.index) % ranks.size == ranks.rank:
                read = (
                    self._validating if batch.validation else self._augmented if batch.copy else self._plain
                )
                mine[batch.copy, batch.index] = read(batch)
        shared = {key: replace(piece, part=replace(piece.part, function=None)) for key, piece in mine.items()}
        pieces = {key: piece for share in ranks.collect(shared) for key, piece in share.items()} | mine

        release_freed_memory()
        plain = [pieces[0, index] for index in batches.sizes]
        fitness = HeadFitness(
            [piece.part for piece in plain], self._head.outputs, self._problem.device, ranks
        )
        used = list(plain)
        for copy in range(1, copies):
            augmented = [pieces[copy, index] for index in batches.sizes if (copy, index) in pieces]
            if self._keeps_labels(augmented, batches, fitness):
                used += augmented
        features = torch.cat([piece.features for piece in used])
        if batches is self._problem.train:
            features[:, torch.stack([piece.unsteady for piece in used]).any(0)] = 0
        return Seen(
            features,
            None if self._rehearsal.layout == "pooled" else torch.cat([piece.given for piece in used]),
            torch.cat([piece.values for piece in plain]),
            fitness,
            _joined([piece.targets for piece in plain if piece.part.rows]),
            _rows([piece.pooled_inputs for piece in plain if piece.part.rows]),
        )

    def _copies(self, batches: Batches, copies: int) -> Iterator[Batch]:
        for copy in range(copies):
            stream: Iterable[Batch] = self._problem.data.augmented(copy) if copy else batches
            yield from (batch for batch in stream if batch.size == batches.sizes[batch.index])

    def _plain(self, batch: Batch) -> _Piece:
        rehearsal, head = self._rehearsal, self._head
        pooled_inputs: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(rehearsal.bypass.remembering(batch))
            reading = stack.enter_context(rehearsal.extractor.reading())
            if rehearsal.layout == "pooled" and head.taps:
                pooled_inputs = stack.enter_context(inputs_that_count(head.taps))
            replay = rehearsal.replays.record(batch)
        rows = rehearsal.rows_of(batch, replay.outputs)
        if not rows:
            return self._empty(batch)
        part = self._part(batch, rows, replay)
        value = replay.value.float().cpu().view(1, part.terms, -1).mean(2)
        features, unsteady = self._columns.table(reading, rows, rehearsal.unmasked)
        return _Piece(
            part,
            part.by_sample(value * (part.samples / part.terms))[0],
            features,
            _flat(replay.outputs[0]),
            unsteady,
            self._targets(batch, rows),
            pooled_inputs[0].cpu() if pooled_inputs else None,
        )

    def _part(self, batch: Batch, rows: int, replay: Replay) -> Part:
        """A mask on the losses can keep one batch's fitness from splitting as the rehearsal's did."""
        terms = len(replay.value)
        trial = self._trial(batch.index, rows).to(self._problem.device)
        if terms == 1 or is_separable(
            replay.function, terms, trial, generator(self._problem.seed, "locality")
        ):
            return Part(batch.size, rows, terms, replay.function)
        return Part(batch.size, rows, 1, lambda outputs: replay.function(outputs).mean(1, keepdim=True))

    def _validating(self, batch: Batch) -> _Piece:
        try:
            return self._plain(batch)
        except Exception as error:  # A training step can fail on other labels in any way.
            if is_out_of_memory(error):
                raise
            self._problem.note(
                f"Validation batches that the fitness cannot score were left out ({cause_of(error)})."
            )
            return self._empty(batch)

    def _augmented(self, batch: Batch) -> _Piece:
        rehearsal = self._rehearsal
        trial = self._trial(batch.index, batch.size).to(self._problem.device)
        with rehearsal.extractor.reading() as reading, self._head.giving(trial) as outputs:
            values = SampleFitness(self._problem).exact(batch)
        if not (rows := rehearsal.rows_of(batch, outputs)):
            return self._empty(batch)
        features, unsteady = self._columns.table(reading, rows, rehearsal.unmasked)
        return _Piece(
            Part(batch.size, rows, 1, None), values.float().cpu(), features, _flat(outputs[0]), unsteady
        )

    def _empty(self, batch: Batch) -> _Piece:
        """Such as another task's batch."""
        return _Piece(
            Part(batch.size, 0, 1, None),
            torch.full((batch.size,), torch.nan),
            torch.zeros(0, self._columns.width),
            torch.zeros(0, self._head.outputs),
            torch.zeros(self._columns.width, dtype=torch.bool),
        )

    def _targets(self, batch: Batch, rows: int) -> Targets | None:
        if self._problem.targets is None or batch.validation:
            return None
        targets = self._problem.targets(batch.data)
        fits = targets is not None and targets.values.shape == (rows, self._head.outputs)
        return targets.on_cpu() if targets and fits else None

    def _trial(self, index: int, rows: int) -> Tensor:
        return torch.randn(rows, self._head.outputs, generator=generator(self._problem.seed, "trial", index))

    def _keeps_labels(self, pieces: list[_Piece], batches: Batches, fitness: HeadFitness) -> bool:
        if [piece.part.rows for piece in pieces] != [part.rows for part in fitness.parts]:
            return False
        trials = [
            self._trial(index, part.rows) for index, part in zip(batches.sizes, fitness.parts, strict=True)
        ]
        expected = fitness.score(torch.cat(trials)[None])[0].split([*batches.sizes.values()])
        return all(
            own.sum().isclose(piece.values.sum(), rtol=1e-3, atol=1e-6) or not own.isfinite().all()
            for own, piece in zip(expected, pieces, strict=True)
            if piece.part.rows
        )


def _flat(outputs: Tensor) -> Tensor:
    return outputs.float().flatten(0, -2).cpu()


def _joined(parts: list[Targets | None]) -> Targets | None:
    known = [part for part in parts if part is not None]
    return type(known[0]).joined(known) if known and len(known) == len(parts) else None


def _rows(parts: list[Tensor | None]) -> Tensor | None:
    known = [part for part in parts if part is not None]
    return torch.cat(known) if known and len(known) == len(parts) else None
