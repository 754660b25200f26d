"""One policy's work on one design: its start-up placement, its episodes and their ledger."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn

from pstl_lightning.modules.macro_placer.agents import Agent, Episode
from pstl_lightning.placement.design import Design
from pstl_lightning.placement.episode_log import EpisodeLog
from pstl_lightning.placement.placer import CONTROLS, EpisodeResult, Placer, SoftPlacer
from pstl_lightning.seeding import derive_seed

_ROW = 16  # episodes per row of the curve, outside training


class EpisodeBudget:
    """Episodes begin from the best of ``start_ups`` start-up placements, or with 0 from an unscreened one."""

    def __init__(
        self, placer: Placer, agent: type[Agent], ledger: EpisodeLog, start_ups: int, seed: int
    ) -> None:
        self.placer, self.ledger = placer, ledger
        self._agent, self._start_ups, self._seed = agent, start_ups, seed

    @cached_property
    def agent(self) -> Agent:
        """Made on first use, since screening the start-ups takes seconds."""
        if self.ledger.start_up is None:
            played = screen(self.placer.design, self.placer.soft_placer, self._start_ups, self._seed)
            self.ledger.add(played)
            self.ledger.start_up = min(played, key=lambda entry: entry[1].score)[0] if played else self._seed
        return self._agent(self.placer, self.placer.electrostatic.start_up(self.ledger.start_up))

    def spent(self) -> int:
        """Return the episodes played, with those of a screening that is still to come."""
        return len(self.ledger.played) + (self._start_ups if self.ledger.start_up is None else 0)

    def sample(self, policy: nn.Module, budget: int) -> None:
        """Play until ``budget`` episodes are spent, learning nothing."""
        seeds = [derive_seed(self._seed, "sample", index) for index in range(self.spent(), budget)]
        agent = self.agent
        for start in range(0, len(seeds), _ROW):
            self.enter(agent.play(policy, seeds[start : start + _ROW], explore=False))

    def enter(self, episodes: Iterable[Episode]) -> None:
        self.ledger.add((episode.seed, episode.outcome) for episode in episodes)


@lru_cache(maxsize=8)
def screen(design: Design, soft_placer: SoftPlacer, count: int, seed: int) -> list[tuple[int, EpisodeResult]]:
    """Play an episode of the untrained prior from each of ``count`` start-ups; return them with their seeds.

    It is cached because a stage validates its starting weights in a module of their own.
    """
    placer, prior = Placer(design, soft_placer), np.zeros((len(design.netlist.names), len(CONTROLS)))
    seeds = [derive_seed(seed, "start-up", index) for index in range(count)]
    return [(own, placer.rollout(placer.electrostatic.start_up(own), prior, own)) for own in seeds]


def pack_ledger(ledger: EpisodeLog) -> dict[str, Any]:
    """Return a ledger as the tensors and primitives that a checkpoint may hold."""
    best = None if ledger.best is None else torch.from_numpy(ledger.best)
    return {**vars(ledger), "played": sorted(ledger.played), "curve": list(ledger.curve), "best": best}


def unpack_ledger(state: dict[str, Any]) -> EpisodeLog:
    best = None if state["best"] is None else state["best"].cpu().numpy()
    return EpisodeLog(state["start_up"], set(state["played"]), list(state["curve"]), best, state["least"])
