"""Solving for one head and its taps: read, find the targets, fit, judge and write."""

from dataclasses import dataclass, field

from torch import Tensor

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps.extraction import Columns
from pstl_lightning.readout import Evidence, Features, Fit, Loss, Ranking, Targets, fit_readout
from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.readout.foreign_loss import ForeignLoss, placed
from pstl_lightning.search.readout.groups import find_duplicates, items_of, joined, known_groups
from pstl_lightning.search.readout.heads import name_of
from pstl_lightning.search.readout.rehearsal import Rehearsal
from pstl_lightning.search.readout.single_pass import Seen, SinglePass
from pstl_lightning.search.readout.targets import find_targets, is_loss_of
from pstl_lightning.search.readout.verdict import Verdict, judge
from pstl_lightning.search.readout.weights import parameters_for
from pstl_lightning.search.strategy import Outcome
from pstl_lightning.search.validation import validation_batches

_ROWS, _MOST_COPIES = 700, 8
"""Augmented copies are read until there are this many rows. More gained under half a point."""


@dataclass(frozen=True)
class Solution:
    """What became of one head."""

    outcome: Outcome
    notes: list[str]
    weights: dict[str, Tensor] = field(default_factory=dict)
    """Empty if the given ones stay."""
    outputs: list[Tensor] = field(default_factory=list)
    """The head's new outputs for each training batch."""
    evidence: Evidence | None = None
    calibrated: bool = False


@dataclass(frozen=True)
class _Labelled:
    """The training rows that a readout can learn from."""

    kept: Tensor
    """(rows,): which those are."""
    features: Features
    targets: Targets
    loss: Loss | None
    groups: Tensor
    """(samples,)"""


class HeadSolver:
    """Rehearses at once, so that a head which cannot be solved for is known before any data is read."""

    def __init__(self, problem: Problem, head: Head, copies: int | None) -> None:
        self._problem = problem
        self.head = head
        self._rehearsal = rehearsal = Rehearsal(problem, head)
        self.bypass = rehearsal.bypass
        wanted = copies or min(-(-_ROWS // problem.train.samples), _MOST_COPIES)
        can_augment = wanted > 1 and rehearsal.layout != "positions" and problem.data.is_augmented()
        self._copies = wanted if can_augment else 1
        rows = round(self._copies * problem.train.samples * rehearsal.rows_per_sample)
        random = generator(problem.seed, "columns")
        self._columns = Columns.choose(rehearsal.extractor, rehearsal.sites, rows, random)

    def moving(self) -> dict[str, int]:
        """Return how many values will move, by name."""
        head = self.head
        moving = {name: self._problem.parameters[name].numel() for name in (head.weight, head.bias) if name}
        if head.taps:
            moving[f"{len(self._columns.by_site)} taps"] = head.outputs * (self._columns.width + 1)
        return moving

    def solve(self) -> Solution:
        """Leave the network as it is.

        Raises:
            InputError: If no sample can be learnt from.
        """
        problem = self._problem
        reader = SinglePass(problem, self.head, self._rehearsal, self._columns)
        training = reader.read(problem.train, self._copies)
        batches = validation_batches(problem, needed=False)
        validation = reader.read(batches) if batches else None
        labelled = self._label(training)
        head_inputs = self._head_inputs(training, labelled)
        ranking = fit_readout(
            labelled.features,
            labelled.targets,
            labelled.loss,
            intercept=bool(self.head.taps or self.head.bias),
            overwrite=True,
        )
        verdict = judge(ranking, labelled.kept, training, validation)
        notes = [*self._left_out(training, labelled), verdict.note]
        if (fit := verdict.fit) is None:
            return Solution(Outcome(verdict.fitness, "", ranking.candidates, verdict.val_fitness), notes)
        change = f"{'taps and head' if fit.tapped else 'head'}: {fit.method}"
        bare = self._bare(fit, ranking, head_inputs, labelled)
        weights = parameters_for(
            problem, self.head, self._columns, fit, bare, self._rehearsal.layout == "pooled"
        )
        outputs = training.fitness.by_part(placed(fit.fitted, labelled.kept), 0)
        is_whole = all(part.rows for part in training.fitness.parts)
        return Solution(
            Outcome(verdict.fitness, change, ranking.candidates, verdict.val_fitness),
            notes,
            {name: problem.ranks.same(value) for name, value in weights.items()},
            outputs if is_whole else [],
            self._evidence(verdict, labelled) if is_whole else None,
            calibrated=fit.method != "default",
        )

    def _label(self, training: Seen) -> _Labelled:
        """Take the module's targets if the fitness is their loss, and else find some."""
        problem, fitness = self._problem, training.fitness
        targets, is_own_loss = training.targets, True
        if targets is None or not is_loss_of(fitness, targets, problem.seed):
            targets, is_own_loss = find_targets(fitness, problem.seed)
        plain = training.features[: fitness.rows]
        is_finite = plain[:, self._columns.final_start :].isfinite().all(1)
        kept = targets.labelled & is_finite
        if not kept.any():
            raise self._nothing_to_fit(training, is_finite)
        sample_of_row = fitness.sample_of_row
        groups = known_groups(problem, list(problem.train.sizes.items()))
        duplicates = find_duplicates(plain, targets.values, sample_of_row, kept, len(groups), problem.seed)
        groups = joined(groups, duplicates)
        features = Features(training.features, self._columns.blocks, groups[sample_of_row], training.given)
        targets = targets.of_samples(kept)
        traced = bool(self._rehearsal.replays.traced)
        loss = None if is_own_loss else ForeignLoss(fitness, kept, targets, traced)
        return _Labelled(kept, features.of_samples(kept), targets, loss, groups)

    def _nothing_to_fit(self, training: Seen, is_finite: Tensor) -> InputError:
        if not is_finite.any():
            cause = (
                "its inputs are not finite for any training sample. Check the data and the weights for NaN"
            )
        elif not training.values.isfinite().any():
            cause = "the fitness is not finite for any training sample. Check the labels and the loss for NaN"
        else:
            cause = (
                "its outputs change the fitness of no training sample. Check that the loss reads this layer, "
                "and that not every label is ignored"
            )
        return InputError(f"No fit could be made for the head {name_of(self._problem, self.head)}: {cause}.")

    def _left_out(self, training: Seen, labelled: _Labelled) -> list[str]:
        samples = len(training.values)
        skipped = samples - len(training.fitness.sample_of_row[labelled.kept].unique())
        return (
            [f"{skipped} of {samples} training samples have no fitness, and were left out."]
            if skipped
            else []
        )

    def _head_inputs(self, training: Seen, labelled: _Labelled) -> Features | None:
        """Return what the head can be fitted to by itself, if it is to stay sound without its taps."""
        if not (self.head.taps and self.head.weight):
            return None
        features = labelled.features
        if self._rehearsal.layout == "pooled":
            # Once the taps have taken over, the outputs no longer show which positions count.
            if training.pooled_inputs is None or not self.head.has_idle_taps:
                return None
            return Features.of(training.pooled_inputs[labelled.kept], features.groups)
        if (span := self._columns.head_span) is None:
            return None
        given = features.given if self.head.has_idle_taps else None
        return Features.of(features.values[:, span].clone(), features.groups, given)

    def _bare(self, fit: Fit, ranking: Ranking, inputs: Features | None, labelled: _Labelled) -> Fit | None:
        """Return the best fit to the head's own inputs, for those who load the network without its taps."""
        if inputs is None:
            return None
        span = self._columns.head_span
        is_last_layer = span is not None and span.start == self._columns.final_start
        if span and is_last_layer and self.head.bias and self.head.has_idle_taps and inputs.given is not None:
            bare = next(own for own in [fit, *ranking.fits] if not own.tapped)
            return bare.of_columns(span)
        intercept = self.head.bias is not None
        return fit_readout(
            inputs, labelled.targets, intercept=intercept, ridge_only=True, overwrite=True
        ).best

    def _evidence(self, verdict: Verdict, labelled: _Labelled) -> Evidence | None:
        if verdict.fit is None or verdict.fit.method == "default" or self._rehearsal.layout == "positions":
            return None
        problem = self._problem
        items = items_of(problem, problem.train.sizes.items()) or list(range(problem.train.samples))
        names = problem.origins and problem.origins.ids
        ids = [names[item] for item in items] if names else items
        outputs = placed(verdict.fit.cross_validated, labelled.kept)
        return Evidence(ids, labelled.groups, outputs, placed(labelled.targets.values, labelled.kept))
