"""A search that solves for the heads and the taps in its first generation, and then stops."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from pstl_lightning.errors import require_at_least
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.head import Head
from pstl_lightning.search.layers import find_layers
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.readout.couplings import heads_interact, penalty_on
from pstl_lightning.search.readout.heads import has_taps, name_of, output_layers, tapped_heads
from pstl_lightning.search.readout.rehearsal import Unsolvable
from pstl_lightning.search.readout.solver import HeadSolver, Solution
from pstl_lightning.search.strategy import Findings, HeadOutputs, Outcome, Search, Strategy, announce

_MOST_SWEEPS = 3
"""How often heads are fitted in turn, if the loss ties them together."""


class Readout(Strategy):
    """Read the data once, fit the output layers and any taps, and let cross-validation choose the fit.

    The other layers stay as they are. Reading them through taps follows Head2Toe (Evci et al., 2022).

    Example::

        ParameterSearch(Readout())

    Args:
        copies: How many augmented copies are read. Default: enough for 700 samples, and at most 8.

    Raises:
        InputError: From ``fit``, if the network has no linear head or the fitness is no sum over samples.
    """

    generations = 1
    checks_batches = True

    def __init__(self, copies: int | None = None) -> None:
        require_at_least(1, copies=copies)
        self.copies = copies

    def start(self, problem: Problem, state: dict[str, Any] | None = None) -> Search:
        """Begin a search, or take up one that has ended."""
        if state:
            return _Solved(state)
        if has_taps(problem):
            return self.solve_for(problem, tapped_heads(problem))
        problem.leave_out_unscored(problem.train, leading=True)
        return self.solve_for(problem, output_layers(problem, find_layers(problem, problem.train.first)[-1]))

    def solve_for(self, problem: Problem, heads: list[Head]) -> Search:
        """Begin a search of these heads, of which the last is the main one.

        Raises:
            Unsolvable: If there is none, or the fitness does not suit the main one.
        """
        if not heads:
            raise Unsolvable("the last searched layer is no ordinary linear layer of up to 1,024 outputs")
        return _ReadoutSearch(problem, heads, self.copies)


class _ReadoutSearch(Search):
    """Fits one head after another, each with a pass of its own and with the earlier ones' new outputs."""

    def __init__(self, problem: Problem, heads: list[Head], copies: int | None) -> None:
        self._problem = problem
        self._solvers = [HeadSolver(problem, heads[-1], copies)]
        for head in reversed(heads[:-1]):
            try:
                self._solvers.insert(0, HeadSolver(problem, head, copies))
            except Unsolvable as unsolvable:
                problem.note(f"The head {name_of(problem, head)} is not fitted, because {unsolvable.reason}.")
        self._solved: _Solved | None = None
        self._main: Solution | None = None
        moving = {name: size for solver in self._solvers for name, size in solver.moving().items()}
        announce(problem, "The readout", moving)

    @property
    def finished(self) -> bool:
        return self._solved is not None

    def advance(self, generation: int) -> Outcome:
        if self._solved is not None:
            return self._solved.advance(generation)
        problem = self._problem
        heads = [solver.head for solver in self._solvers]
        solutions, candidates = self._sweep(_MOST_SWEEPS if heads_interact(problem, heads) else 1)
        weights = {name: value for solution in solutions for name, value in solution.weights.items()}
        penalty = penalty_on(problem, heads, weights) if weights else 0.0
        problem.commit(weights)
        if taps := heads[-1].taps:
            taps.refresh()

        self._main = solutions[-1]
        main = self._main.outcome
        outcome = Outcome(
            main.fitness + penalty,
            "; ".join(own.outcome.mutation for own in solutions if own.weights),
            candidates,
            None if main.val_fitness is None else main.val_fitness + penalty,
        )
        notes = [
            f"{name_of(problem, head)}: {note}" if len(heads) > 1 else note
            for head, solution in zip(heads, solutions, strict=True)
            for note in solution.notes
        ]
        if penalty:
            notes.append(
                f"The loss has a term on the weights themselves, such as weight decay. It changed by "
                f"{penalty:.3g}, since the search chose its own penalty by cross-validation."
            )
        self._solved = _Solved(
            {"outcome": asdict(outcome), "notes": notes, "calibrated": self._main.calibrated}
        )
        return outcome

    def _sweep(self, times: int) -> tuple[list[Solution], int]:
        """Return each head's latest solution with weights, if it had one, and the number of candidates."""
        latest: dict[HeadSolver, Solution] = {}
        candidates = 0
        with ExitStack() as stack:
            for solver in self._solvers * times:
                solution = solver.solve()
                candidates += solution.outcome.candidates
                stack.enter_context(self._problem.trying(solution.weights))
                if solution.weights or solver not in latest:
                    latest[solver] = solution
                else:  # The weights stay, but the other heads have changed their fitness.
                    outcome = replace(solution.outcome, mutation=latest[solver].outcome.mutation)
                    latest[solver] = replace(latest[solver], outcome=outcome)
        return list(latest.values()), candidates

    def head_outputs(self) -> HeadOutputs | None:
        if self._main is None:
            return None
        solver = self._solvers[-1]
        return HeadOutputs(solver.head, solver.bypass, self._main.evidence, bool(self._main.outputs))

    def epoch(self, problem: Problem) -> Iterator[Batch]:
        if self._main is None or not self._main.outputs:
            yield from problem.train
            return
        ranks = problem.ranks
        for batch, outputs in zip(problem.train, self._main.outputs, strict=True):
            if batch.index % ranks.size == ranks.rank or problem.train.count < ranks.size:
                with self._solvers[-1].bypass.giving(batch, outputs.to(problem.device)):
                    yield batch

    def state_dict(self) -> dict[str, Any]:
        return self._solved.state_dict() if self._solved else {}

    def findings(self) -> Findings:
        return self._solved.findings() if self._solved else Findings("per sample")


class _Solved(Search):
    """What is left of a search once it has run."""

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
        calibrated = self._state.get("calibrated", bool(self._state["outcome"]["mutation"]))
        return Findings("per sample", notes=list(self._state["notes"]), calibrated=calibrated)
