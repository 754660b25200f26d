"""What the seeds say: each row's mean, and its paired difference from a baseline."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.special import stdtrit

from pstl_lightning.transfer.methods import Row

REFERENCE = Row("finetune")
_STANDARD = {"seed", "test", "test_full", "seconds", "source_seconds", "validation"}
_STANDARD |= {"learning_rate", "rate_factor"}


def number(value: float | None, sign: str = "") -> str:
    """Write a score with the digits that matter."""
    if value is None:
        return "n/a"
    if value and abs(value) < 1e-3:
        return f"{value:{sign}.1e}"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.{4 if abs(value) < 10 else 1}f}"


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% t interval, which one value does not give."""

    mean: float | None
    margin: float | None = None

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Estimate":
        """A missing value, such as a diverged seed's, leaves no mean: the rest would flatter the method."""
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return cls(None)
        if len(known) == 1:
            return cls(known[0])
        error = statistics.stdev(known) / math.sqrt(len(known))
        return cls(statistics.fmean(known), float(stdtrit(len(known) - 1, 0.975)) * error)

    def text(self, sign: str = "") -> str:
        return number(self.mean, sign) + ("" if self.margin is None else f" ± {number(self.margin)}")


@dataclass(frozen=True)
class Line:
    """One row over its seeds. ``difference`` is from the reference on the same seeds, in ``test_full``."""

    row: Row
    runs: dict[int, Mapping[str, Any]]
    difference: Estimate | None
    verdict: str

    @property
    def untuned(self) -> list[str]:
        """Why it could not be tuned in some seed, if so."""
        return list(dict.fromkeys(run["untuned"] for run in self.runs.values() if run.get("untuned")))

    def estimate(self, key: str) -> Estimate:
        return Estimate.of([run.get(key) for run in self.runs.values()])


class Comparison:
    """The ``runs`` of a ``results.json``, row by row, against the row ``reference``."""

    def __init__(
        self, metric: str, mode: str, runs: Sequence[Mapping[str, Any]], reference: Row = REFERENCE
    ) -> None:
        self.metric, self.mode, self._runs, self._against = metric, mode, runs, reference
        self.seeds = sorted({run["seed"] for run in runs})
        self.extras = list(
            dict.fromkeys(
                key for run in runs for key in run if key not in _STANDARD and type(run[key]) in (int, float)
            )
        )
        rows: dict[Row, dict[int, Mapping[str, Any]]] = {}
        for run in runs:
            rows.setdefault(Row(run["method"], run["strategy"]), {})[run["seed"]] = run
        self.lines = [self._line(row, own, rows.get(reference, {})) for row, own in rows.items()]
        self.reference = next((line for line in self.lines if line.row == reference), None)

    def against_best(self) -> "Comparison":
        """Return the same runs against the best row that does not search. The choice favours that row."""
        sign = 1 if self.mode == "max" else -1
        means = {line.row: line.estimate("test_full").mean for line in self.lines if not line.row.strategy}
        scores = {row: sign * mean for row, mean in means.items() if mean is not None}
        return Comparison(
            self.metric, self.mode, self._runs, max(scores, key=scores.__getitem__, default=REFERENCE)
        )

    def samples(self, key: str) -> str:
        """Say how many samples lie behind ``test`` or ``test_full``, or nothing if that is not known."""
        counts = {run.get("samples", {}).get(key) for run in self._runs} - {None}
        ends = [f"{count:,}" for count in sorted({min(counts), max(counts)})] if counts else []
        return " to ".join(ends)

    def heading(self, key: str) -> str:
        words = "all held out" if key == "test_full" else "test split"
        return f"{words} (n={count})" if (count := self.samples(key)) else words

    def _line(self, row: Row, runs: dict[int, Mapping[str, Any]], reference: Mapping[int, Any]) -> Line:
        pairs = [
            (run["test_full"], reference[seed]["test_full"])
            for seed, run in runs.items()
            if seed in reference
        ]
        if row == self._against or not pairs:
            return Line(row, runs, None, "")
        difference = Estimate.of([None if None in pair else pair[0] - pair[1] for pair in pairs])
        if difference.mean is None:
            verdict = "no score"
        elif difference.margin is None:
            verdict = "one seed cannot tell"
        elif abs(difference.mean) <= difference.margin:
            verdict = "within noise"
        else:
            verdict = "better" if (difference.mean > 0) == (self.mode == "max") else "worse"
        return Line(row, runs, difference, verdict)

    @property
    def caption(self) -> str:
        direction = "higher" if self.mode == "max" else "lower"
        spread = "one seed" if len(self.seeds) == 1 else f"mean ± 95% interval over {len(self.seeds)} seeds"
        return f"{self.metric} ({direction} is better), {spread}"

    def caveats(self, *lines: Line) -> list[str]:
        """Return a sentence on each of these lines, or of all, that could not be tuned."""
        return [
            f"{line.row.label} is untuned: {reason}."
            for line in lines or self.lines
            for reason in line.untuned
        ]

    def _qualified(self, line: Line) -> str:
        doubts = ["untuned"] * bool(line.untuned)
        if self.reference and self.reference.untuned and line is not self.reference:
            doubts.append(f"{self._against.label} untuned")
        return f"{line.verdict} ({', '.join(doubts)})".strip() if doubts else line.verdict

    def table(self) -> list[list[str]]:
        """Return the header and a list of cells per line."""
        paired = (
            [f"against {self._against.label}", "verdict"] if self.reference and len(self.lines) > 1 else []
        )
        table = [
            ["method", self.heading("test_full"), *paired, "seconds", self.heading("test"), *self.extras]
        ]
        for line in self.lines:
            difference = line.difference.text("+") if line.difference else ""
            against = [difference, self._qualified(line)] if paired else []
            extras = [line.estimate(key).mean for key in self.extras]
            table.append(
                [
                    line.row.label,
                    line.estimate("test_full").text(),
                    *against,
                    f"{line.estimate('seconds').mean:.1f}",
                    line.estimate("test").text(),
                    *(
                        "" if v is None else f"{v:,.0f}" if float(v).is_integer() else number(v)
                        for v in extras
                    ),
                ]
            )
        return table

    def as_text(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        best = self.against_best()
        if best.reference and best.reference.row != self._against:
            lines += [
                f"{line.row.label} against the best baseline, {best.reference.row.label}: "
                f"{line.difference.text('+')}, {best._qualified(line)}"
                for line in best.lines
                if line.row.strategy and line.difference
            ]
        return "\n".join([self.caption, *lines, *self.caveats()])
