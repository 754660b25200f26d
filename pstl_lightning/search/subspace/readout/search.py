"""A search that solves for the head and the taps in its first generation, and then stops."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from pstl_lightning.networks.taps import TAP_PARAMETERS, Site
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.head import Head
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.strategy import Evidence, Findings, Outcome, Search, announce, beats
from pstl_lightning.search.subspace.acceptance import held_out, worse_beyond_noise
from pstl_lightning.search.subspace.readout.regression import Fit
from pstl_lightning.search.subspace.readout.single_pass import Seen, SinglePass
from pstl_lightning.search.subspace.readout.solver import Features, Solution, Solver, finalists
from pstl_lightning.search.subspace.readout.targets import find_targets

_ROWS, _MOST_COPIES = 700, 8
"""Augmented copies are read until there are this many rows. More gained under half a point."""


class ReadoutSearch(Search):
    """Regresses what the fitness asks of each sample on its features, judged by held-out fitness."""

    def __init__(self, problem: Problem, head: Head, copies: int | None) -> None:
        self._problem, self._head = problem, head
        wanted = copies or min(-(-_ROWS // problem.train.samples), _MOST_COPIES)
        self._copies = wanted if wanted > 1 and problem.data.is_augmented() else 1
        self._pass = SinglePass(problem, head, self._copies)
        self._done: Solved | None = None
        self._outputs: Tensor | None = None
        self._evidence: Evidence | None = None
        moving = {name: problem.parameters[name].numel() for name in (head.weight, head.bias) if name}
        if head.taps:
            columns = sum(map(len, self._pass.columns.values()))
            moving[f"{len(self._pass.columns)} taps"] = head.outputs * (columns + 1)
        announce(problem, "Subspace", moving)
        problem.say("It solves for them anew, keeping as much of the present head's outputs as helps.")

    @property
    def finished(self) -> bool:
        return self._done is not None

    def advance(self, generation: int) -> Outcome:
        if self._done is not None:
            return self._done.advance(generation)
        problem, head = self._problem, self._head
        seen = self._pass.read(problem.train, self._copies)
        self._pass.check_bypass()
        notes, validation = [], None
        if batches := held_out(problem, needed=False):
            validation = self._pass.read(batches, 1)
        solutions, usable, candidates = self._solve(seen)
        if skipped := int((~usable).sum()):
            notes.append(f"{skipped} of {len(usable)} training samples have no fitness, and were left out.")

        before = [seen.values[usable], *([validation.values] if validation else [])]
        solution = solutions[0] if solutions else None
        after = [solution.values] if solution else before
        if solution and validation:
            values = validation.fitness.score(
                torch.stack([_outputs(own.fit, validation) for own in solutions])
            )
            chosen = int(values.nanmean(1).nan_to_num(torch.inf).argmin())
            solution, after = solutions[chosen], [solutions[chosen].values, values[chosen]]
        # The given weights may have trained on these very samples, so a tie keeps them.
        known = [values.isfinite() if values.isfinite().any() else values != 0 for values in after]
        before, after = ([v[k] for v, k in zip(part, known, strict=True)] for part in (before, after))
        better = beats(float(torch.cat(after).mean()), float(torch.cat(before).mean()))
        if validation and worse_beyond_noise(after[1], before[1]):
            better = False
        elif validation and worse_beyond_noise(before[1], after[1]):
            better = True
        if solution and better:
            weights = {name: problem.ranks.same(value) for name, value in self._weights(solution.fit).items()}
            self._outputs = solution.fit.outputs
            fitness = float(seen.fitness.score(solution.fit.outputs[None])[0, usable].mean())
            change = f"{'taps and head' if solution.tapped else 'head'}: {solution.method}"
            read, score = "every layer" if solution.tapped else "the last layer alone", float(after[0].mean())
            notes.append(f"{solution.method.title()} regression on {read} held out best, at {score:.4g}.")
            unseen: Tensor | None = solution.fit.held_out
        else:
            weights, change, after, unseen = {}, "", before, None
            fitness = float(before[0].mean())
            notes.append("No fit had a better held-out fitness than the given weights, so they were kept.")
        problem.commit(weights)
        if head.taps:
            head.taps.refresh()
        self._evidence = Evidence(head, unseen, self._pass.bypass)
        outcome = Outcome(
            fitness,
            change,
            candidates,
            float(after[1].mean()) if validation else None,
        )
        self._done = Solved({"outcome": asdict(outcome), "notes": notes})
        return outcome

    def _solve(self, seen: Seen) -> tuple[list[Solution], Tensor, int]:
        """Return the finalists, the samples that they were made from, and the number of candidates."""
        problem, head, samples = self._problem, self._head, len(seen.values)
        trial = torch.randn(samples, head.outputs, generator=generator(problem.seed, "trial"))
        targets, usable = find_targets(seen.fitness.score, seen.fitness.probe, trial)
        if usable.sum() < 2:
            return [], usable, 0
        rows, features, given = usable.repeat(len(seen.features) // samples), seen.features, seen.given
        if not usable.all():
            features, given = features[rows], None if given is None else given[rows]

        def placed(outputs: Tensor) -> Tensor:
            whole = outputs.new_zeros(len(outputs), samples, head.outputs)
            whole[:, usable] = outputs
            return whole

        taps, columns = head.taps, self._pass.columns
        final = sum(taps is None or taps.is_final(tap) for tap in columns)
        widths, groups = list(map(len, columns.values())), _repeats(problem, seen)[usable]
        tables = [Features(features, widths, final, groups, given, intercept=bool(taps or head.bias))]
        if targets.exact.all() and len(features) > (plain := len(groups)):
            # In a regression, noisy copies only imitate the penalty, so the plain samples compete alone.
            own = None if given is None else given[:plain]
            tables.append(replace(tables[0], values=features[:plain].clone(), given=own))
        wanted = replace(targets, values=targets.values[usable])
        solvers = [
            Solver(
                table, wanted, lambda outputs: seen.fitness.score(placed(outputs))[:, usable], problem.ranks
            )
            for table in tables
        ]
        solutions = []
        for found in finalists([found for solver in solvers for found in solver.solve()]):
            unseen, outputs = placed(torch.stack([found.fit.held_out, found.fit.outputs]))
            solutions.append(replace(found, fit=replace(found.fit, held_out=unseen, outputs=outputs)))
        return solutions, usable, sum(solver.candidates for solver in solvers)

    def _weights(self, fit: Fit) -> dict[str, Tensor]:
        """Return the parameters that give the fit's outputs. What the head can hold goes into the head."""
        head, parameters, trust = self._head, self._problem.parameters, float(fit.trust)
        if head.taps:
            head.taps.make_room(self._pass.columns, per_position=False)
        parts = dict(
            zip(
                self._pass.columns,
                fit.weight.T.split(list(map(len, self._pass.columns.values())), 1),
                strict=True,
            )
        )
        weight, bias, gain = (head.prefix + name for name in TAP_PARAMETERS)
        names = [name for name in (head.weight, head.bias, *([weight, bias] if head.taps else [])) if name]
        new = {name: parameters[name].float().cpu() * trust for name in names}
        last = head.taps.head_site if head.taps else Site(0, 0)
        holds_all = head.weight and (head.bias or not head.taps or head.layer.bias is None)
        if head.taps:
            kept = (1 + parameters[gain].float().cpu()) * trust
            if holds_all and last in parts and self._pass.is_flat:
                new |= {
                    name: parameters[name].float().cpu() * kept for name in (head.weight, head.bias) if name
                }
                new[gain] = torch.zeros(1)
            else:
                new, holds_all = {weight: new[weight], bias: new[bias], gain: kept - 1}, False
        if holds_all:
            new[str(head.weight)] += parts.pop(last)
        for tap, part in parts.items():
            assert head.taps is not None
            head.taps.weight_at(new[weight], tap)[:, self._pass.columns[tap]] += part
        if offset := (head.bias if holds_all else None) or (bias if head.taps else None):
            new[offset] += fit.bias
        return {name: value.to(parameters[name]) for name, value in new.items()}

    def evidence(self) -> Evidence | None:
        return self._evidence

    @contextmanager
    def _replaying(self, batch: Batch, start: int) -> Iterator[None]:
        assert self._outputs is not None
        outputs = self._outputs[start : start + batch.size].to(self._problem.device)
        with self._pass.bypass.skipping(batch), self._head.giving(outputs):
            yield

    def epoch(self, problem: Problem) -> Iterator[Batch]:
        ranks, start = problem.ranks, 0
        for batch in problem.train:
            if self._outputs is None:
                yield batch
            elif batch.index % ranks.size == ranks.rank or problem.train.count < ranks.size:
                with self._replaying(batch, start):
                    yield batch
            start += batch.size

    def state_dict(self) -> dict[str, Any]:
        return self._done.state_dict() if self._done else {}

    def findings(self) -> Findings:
        return self._done.findings() if self._done else Findings("per sample")


class Solved(Search):
    """What is left of a :class:`ReadoutSearch` once it has run."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    @property
    def finished(self) -> bool:
        return True

    def advance(self, generation: int) -> Outcome:
        return replace(Outcome(**self._state["outcome"]), mutation="", candidates=0)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def findings(self) -> Findings:
        solved = bool(self._state["outcome"]["mutation"])
        return Findings("per sample", notes=list(self._state["notes"]), calibrated=solved)


def _outputs(fit: Fit, seen: Seen) -> Tensor:
    outputs = torch.addmm(fit.bias, seen.features.nan_to_num(0, 0, 0), fit.weight)
    return outputs + fit.trust * seen.given if fit.trust and seen.given is not None else outputs


def _repeats(problem: Problem, seen: Seen) -> Tensor:
    """Number the samples so that repeats share a number. One would vouch for the other when left out."""
    samples = len(seen.values)
    if problem.data.sources is not None and len(problem.data.sources) >= samples:
        numbers: Tensor = torch.tensor(problem.data.sources[:samples]).unique(return_inverse=True)[1]
        return numbers
    features = seen.features[:samples].nan_to_num(0, 0, 0)
    sketch = features @ torch.randn(features.shape[1], 4, generator=generator(problem.seed, "repeats"))
    order = sketch[:, 0].argsort()
    # Equal samples in other batches differ by rounding.
    apart = (sketch[order].diff(dim=0).abs() > 1e-3 * sketch.std(0)).any(1)
    return torch.cat([apart.new_zeros(1), apart]).cumsum(0)[order.argsort()]
