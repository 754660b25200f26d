"""The episodes spent on one design: how many, how good they were over time, and the best placement."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from pstl_lightning.placement.cost.proxy import Cost
from pstl_lightning.placement.design import Floats
from pstl_lightning.placement.placer import EpisodeResult

CURVE = ("episodes", *Cost._fields, "best", "dead_ends")


@dataclass
class EpisodeLog:
    """An episode is known by its seed and its exact placement, and counts once however often it is played.

    On a processor that rounds otherwise, the same weights play another episode.
    """

    start_up: int | None = None
    """The seed of the start-up placement that episodes begin from, once it is chosen."""
    played: set[int] = field(default_factory=set)
    curve: list[list[float]] = field(default_factory=list)
    """Rows of ``CURVE``, with the mean costs of the finished episodes since the row before."""
    best: Floats | None = None
    least: float = math.inf
    polished: dict[str, Floats] = field(default_factory=dict)
    """What became of ``best``, by the settings of the polish."""

    def add(self, episodes: Iterable[tuple[int, EpisodeResult]], only: EpisodeResult | None = None) -> None:
        """Enter episodes, each with its seed, as one row of the curve. Their order does not matter.

        If ``only`` is one of them, no other can become the best.
        """
        known = {_identity(seed, outcome): outcome for seed, outcome in episodes}
        new = [known[identity] for identity in sorted(known.keys() - self.played)]
        if not new:
            return
        self.played |= known.keys()
        for outcome in [only] if only else new:
            if outcome.cost and outcome.cost.proxy < self.least:
                self.best, self.least, self.polished = outcome.position, outcome.cost.proxy, {}
        costs = [outcome.cost for outcome in new if outcome.cost]
        means = np.mean(costs, axis=0).tolist() if costs else [math.nan] * len(Cost._fields)
        self.curve.append([len(self.played), *means, self.least, len(new) - len(costs)])


def _identity(seed: int, outcome: EpisodeResult) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d" % seed + outcome.position.tobytes(), digest_size=7).digest())
