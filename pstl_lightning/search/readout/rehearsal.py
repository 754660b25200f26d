"""Trying the head, the fitness and the taps on one batch, to learn how all the data can be read."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps import Reading, Site
from pstl_lightning.networks.taps.extraction import Extractor, returned_by
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.bypass import Bypass
from pstl_lightning.search.head import Head
from pstl_lightning.search.head_replay import HeadReplays, OfOutputs, agree
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.readout.head_fitness import is_separable
from pstl_lightning.search.readout.heads import MOST_OUTPUTS
from pstl_lightning.search.sample_fitness import SampleFitness

Layout = Literal["samples", "positions", "pooled"]
"""What the head gives a row for. ``pooled`` is each position too, but the network then makes them one."""
_LEAST_ROOM = 2**25


class Unsolvable(InputError):
    """The network has no head to solve for, or the fitness is no sum over samples of that head's outputs."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Readout cannot fit this network, because {reason}. Use Subspace, which then takes steps."
        )
        self.reason = reason


class Rehearsal:
    """Finds the head's ``layout``, the terms that the fitness is a mean of, and the features that are sound.

    Raises:
        Unsolvable: If the fitness does not suit.
        InputError: If the network's taps do not.
    """

    def __init__(self, problem: Problem, head: Head) -> None:
        self._problem = problem
        self._head = head
        self.bypass = Bypass(problem, head)
        # One row for all, since the head's shape is not known yet. It is positive, as a rate must be.
        self._trial = 0.1 + torch.rand(head.outputs, generator=generator(problem.seed, "rehearsal"))
        self._trial = self._trial.to(problem.device)
        self._batch, self._expected, self.layout, self._rows = self._first_run()
        self.extractor = Extractor(head.layer, head.taps, per_position=self.layout == "positions")
        self.bypass.room = problem.budget.left
        # First, since a batch with as many samples as tokens would not show the taps which axis is which.
        alone = self._read_two()
        self.replays, reading = self._find_terms()
        if self.replays.traced:
            own_bytes = sum(tensor.nbytes for tensor in problem.network.parameters())
            self.bypass.room = min(self.bypass.room, max(own_bytes, _LEAST_ROOM))
        self.sites = reading.features if self.layout == "positions" else _independent(reading, alone)
        """The features of the sites that can be used."""
        self.unmasked = reading.unmasked
        self.rows_per_sample = self._rows / self._batch.size
        if not any(map(self.extractor.is_final, self.sites)):
            raise Unsolvable("the head's inputs depend on the other samples of the batch, or on padding")

    def rows_of(self, batch: Batch, outputs: list[Tensor]) -> int:
        """Return how many rows the head gave a batch, or 0 if it did not run as it should."""
        if len(outputs) != 1:
            return 0
        if self.layout == "positions":
            return outputs[0].shape[:-1].numel()
        return batch.size if len(outputs[0]) == batch.size else 0

    def _first_run(self) -> tuple[Batch, Tensor, Layout, int]:
        """Return a batch that runs the head, its fitness at the trial outputs, the layout and the rows."""
        problem, head = self._problem, self._head
        sizable = sorted((batch for batch in problem.train.kept if batch.size > 3), key=lambda own: own.size)
        for batch in [*sizable[:1], *problem.train.kept[:8], problem.train.first]:
            self.bypass.forget()
            with (
                returned_by(head.taps.network if head.taps else head.layer) as returned,
                head.giving(self._trial) as outputs,
                self.bypass.learning(),
            ):
                value = problem.fitness(batch).float().mean()
            if outputs and value.isfinite():
                break
        else:
            problem.require_fitness(batch)
        if len(outputs) != 1:
            raise self._refusal(f"the head runs {len(outputs)} times in a step, not once")
        shape = outputs[0].shape
        if shape[:-1] == (batch.size,):
            return batch, value, "samples", batch.size
        if len(shape) < 2 or (len(shape) > 2 and shape[0] != batch.size):
            raise self._refusal(
                f"the head gives {tuple(shape)} for {batch.size} samples, which do not come first"
            )
        if len(shape) > 2 and any(own.shape == (batch.size, head.outputs) for own in returned):
            return batch, value, "pooled", batch.size
        if head.outputs > MOST_OUTPUTS:
            raise self._refusal(f"the head gives each position more than {MOST_OUTPUTS:,} outputs")
        return batch, value, "positions", shape[:-1].numel()

    def _refusal(self, reason: str) -> InputError:
        if (taps := self._head.taps) is None:
            return Unsolvable(reason)
        return InputError(
            f"The taps on {type(taps.network).__name__} cannot be searched: {reason}. The head is taken to "
            f"be {taps.head_name!r}. Name another with add_taps(head=...), or leave add_taps out."
        )

    def _find_terms(self) -> tuple[HeadReplays, Reading]:
        """Split the fitness as finely as is sound. A coarser split is preferred if only it can be traced."""
        problem, batch = self._problem, self._batch
        ways: list[Callable[[Batch], Tensor]] = [self._by_row] if self.layout == "positions" else []
        if self.layout != "positions" or self._rows % batch.size == 0:
            ways.append(SampleFitness(problem))
        ways.append(partial(_whole, problem))
        untraced = []
        for way in ways:
            replays = HeadReplays(problem, self._head, self.bypass, way)
            with self.bypass.remembering(batch), self.extractor.reading() as reading:
                replay = replays.record(batch)
            self._check_bypass()
            if self._is_sound(replays.check(batch, replay, self._rows).function):
                if replays.traced or not problem.incremental:
                    return replays, reading
                untraced.append((replays, reading))
        if not untraced:
            raise Unsolvable("the fitness is not a sum over samples")
        return untraced[0]

    def _by_row(self, batch: Batch) -> Tensor:
        rows = [batch.size]
        layer = self._head.layer
        with layer.register_forward_hook(lambda _, __, output: rows.append(output.shape[:-1].numel())):
            return SampleFitness(self._problem)(batch, lambda: rows[-1])

    def _check_bypass(self) -> None:
        """Stop skipping modules if that changes the fitness."""
        with suppress(Exception):  # Users' code may need what a skipped module leaves behind.
            with self.bypass.giving(self._batch, self._trial.expand(self._rows, -1)):
                value = self._problem.fitness(self._batch).float().mean()
            if agree(value, self._expected):
                return
        self.bypass.forget()

    def _is_sound(self, function: OfOutputs) -> bool:
        """Tell whether the terms make up the fitness, and each is a sum over its own rows and no others."""
        terms = function(self._trial.expand(1, self._rows, -1))[0]
        if not agree(terms.float().mean(), self._expected, dtype=terms.dtype):
            return False
        random = generator(self._problem.seed, "locality")
        trial = torch.randn(self._rows, self._head.outputs, generator=random).to(self._problem.device)
        return is_separable(function, len(terms), trial, random)

    def _read_two(self) -> Reading:
        """Return what the taps see of two samples without the rest of their batch, if that can be tried."""
        if self._head.taps is None or self._batch.size < 4:
            return Reading()
        with self.extractor.reading() as reading, suppress(Exception):  # Users' code may need a whole batch.
            self._problem.fitness(self._batch.head(2))
        return reading


def _independent(reading: Reading, alone: Reading) -> dict[Site, Tensor]:
    """Return the features that the first two samples also have ``alone``."""
    if {len(features) for features in alone.features.values()} != {2}:
        return reading.features

    def is_same(site: Site, together: Tensor) -> bool:
        if site not in alone.features or alone.unmasked[site] != reading.unmasked[site]:
            return False
        gap = (alone.features[site] - together[:2]).nan_to_num().norm()
        together = together.nan_to_num()
        # Wide enough for int8, whose scales depend on the batch.
        return bool(gap <= 0.75 * together.std(0).norm() + 1e-4 * together[:2].norm())

    return {site: features for site, features in reading.features.items() if is_same(site, features)}


def _whole(problem: Problem, batch: Batch) -> Tensor:
    return problem.fitness(batch).float().mean()[None]
