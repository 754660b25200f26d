"""One policy's work on one design: its start-up placement, its episodes, their log and the polish."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.modules.macro_placer.agents import Agent, Episode
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Floats
from pstl_lightning.placement.episode_log import EpisodeLog
from pstl_lightning.placement.placer import CONTROLS, EpisodeResult, Placer
from pstl_lightning.placement.placers.annealing import polish, usual_sweeps
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.seeding import derive_seed
from pstl_lightning.threads import Result, in_threads

_ROW = 16  # episodes per row of the curve, outside training
_TRIALS = (24, 0.005), (6, 0.04)
"""The rounds in which start-ups are polished: the most that take part, and their share of the moves."""


class Polish(NamedTuple):
    """The moves per macro, or None for as many as suit the design, and how many polishes try them."""

    sweeps: int | None
    repeats: int


class EpisodeBudget:
    """Episodes begin from the best of ``start_ups`` start-up placements, or with 0 from an unscreened one.

    A method that takes ``ranks`` shares its work among them, and all must call it.
    """

    def __init__(
        self, placer: Placer, agent: type[Agent], log: EpisodeLog, start_ups: int, polish: Polish, seed: int
    ) -> None:
        self.placer, self.log = placer, log
        self._agent, self._start_ups, self._seed = agent, start_ups, seed
        self._sweeps = usual_sweeps(placer.design) if polish.sweeps is None else polish.sweeps
        self._polishes = polish.repeats

    def screen(self, ranks: Ranks) -> int:
        """Choose a start-up placement by an episode of the untrained prior from each. Return its seed.

        The better half get short polishes too, which foretell the final cost far better.
        """
        if self.log.start_up is None:
            seeds = [derive_seed(self._seed, "start-up", index) for index in range(self._start_ups)]
            played = dict(
                zip(seeds, _shared(self._try_start_up, seeds, ranks, "Screening start-ups"), strict=True)
            )
            seeds.sort(key=lambda seed: played[seed].score)
            finalists = [seed for seed in seeds[: len(seeds) // 2] if played[seed].cost]
            for most, share in _TRIALS:
                if len(finalists := finalists[:most]) > 1 and (sweeps := int(self._sweeps * share)):
                    costs = _shared(
                        partial(self._trial, played, sweeps), finalists, ranks, "Polishing start-ups"
                    )
                    seeds = finalists = [finalists[index] for index in np.argsort(costs, kind="stable")]
            self.log.start_up = seeds[0] if seeds else self._seed
            self.log.add(played.items(), only=played.get(self.log.start_up))
        return self.log.start_up

    def _trial(self, played: dict[int, EpisodeResult], sweeps: int, seed: int) -> float:
        design = self.placer.design
        return proxy_cost(design, *polish(design, played[seed].position, sweeps, [2 * seed])).proxy

    def _try_start_up(self, seed: int) -> EpisodeResult:
        guide = self.placer.electrostatic.start_up(seed)
        return self.placer.rollout(guide, np.zeros((len(guide), len(CONTROLS))), seed)

    @cached_property
    def agent(self) -> Agent:
        """Made on first use, since screening takes seconds."""
        return self._agent(self.placer, self.placer.electrostatic.start_up(self.screen(Ranks())))

    def spent(self) -> int:
        """Return the episodes played, with those of a screening that is still to come."""
        return len(self.log.played) + (self._start_ups if self.log.start_up is None else 0)

    def sample(self, policy: nn.Module, budget: int, ranks: Ranks) -> None:
        """Play until ``budget`` episodes are spent, learning nothing."""
        self.screen(ranks)
        seeds = [derive_seed(self._seed, "sample", index) for index in range(self.spent(), budget)]
        for start in tracked(range(0, len(seeds), _ROW), "Sampling placements", shown=ranks.is_first):
            row = seeds[start : start + _ROW]
            self.enter(ranks.joined(self.agent.play(policy, row[ranks.share(len(row))], explore=False)))

    def polished(self, ranks: Ranks) -> Floats:
        """Return the best of the polishes of the best placement. The log keeps it."""
        design, log = self.placer.design, self.log
        if log.best is None:
            raise InputError(
                f"All {len(log.played)} episodes on {design.name} ran out of cells, so there is no "
                "placement. Raise model.episodes, or set model.policy to maps, which packs the macros when "
                "it must."
            )
        if (settings := f"{self._polishes} of {self._sweeps}") not in log.polished:
            seeds = [2 * derive_seed(self._seed, "polish") + index for index in range(self._polishes)]
            mine = polish(
                design, log.best, self._sweeps, seeds[ranks.share(len(seeds))], torch.get_num_threads()
            )
            log.polished[settings] = min(ranks.joined(mine), key=lambda own: proxy_cost(design, own).proxy)
        return log.polished[settings]

    def enter(self, episodes: Iterable[Episode]) -> None:
        self.log.add((episode.seed, episode.outcome) for episode in episodes)


def _shared(work: Callable[[int], Result], seeds: list[int], ranks: Ranks, what: str) -> list[Result]:
    """Return each seed's result, from all ranks and their threads."""
    mine = seeds[ranks.share(len(seeds))]
    results = in_threads(work, mine, torch.get_num_threads())
    return ranks.joined(list(tracked(results, what, len(mine), ranks.is_first)))


def pack_log(log: EpisodeLog) -> dict[str, Any]:
    """Return an episode log as the tensors and primitives that a checkpoint may hold."""
    best = None if log.best is None else torch.from_numpy(log.best)
    polished = {settings: torch.from_numpy(position) for settings, position in log.polished.items()}
    return vars(log) | {
        "played": sorted(log.played),
        "curve": list(log.curve),
        "best": best,
        "polished": polished,
    }


def unpack_log(state: dict[str, Any]) -> EpisodeLog:
    best = None if state["best"] is None else state["best"].cpu().numpy()
    polished = {settings: position.cpu().numpy() for settings, position in state.get("polished", {}).items()}
    return EpisodeLog(
        state["start_up"], set(state["played"]), list(state["curve"]), best, state["least"], polished
    )
