"""One policy's work on one design: its start-up placement, its episodes and their log."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from pstl_lightning.messages import tracked
from pstl_lightning.modules.macro_placer.agents import Agent, Episode
from pstl_lightning.placement.episode_log import EpisodeLog
from pstl_lightning.placement.placer import CONTROLS, Placer
from pstl_lightning.placement.threads import in_threads
from pstl_lightning.seeding import derive_seed

_ROW = 16  # episodes per row of the curve, outside training


class EpisodeBudget:
    """Episodes begin from the best of ``start_ups`` start-up placements, or with 0 from an unscreened one."""

    def __init__(
        self, placer: Placer, agent: type[Agent], log: EpisodeLog, start_ups: int, seed: int
    ) -> None:
        self.placer, self.log = placer, log
        self._agent, self._start_ups, self._seed = agent, start_ups, seed

    @cached_property
    def agent(self) -> Agent:
        """Made on first use, since playing the untrained prior from each start-up takes seconds."""
        if self.log.start_up is None:
            placer, prior = self.placer, np.zeros((len(self.placer.design.netlist.names), len(CONTROLS)))
            seeds = [derive_seed(self._seed, "start-up", index) for index in range(self._start_ups)]
            screening = in_threads(
                lambda own: (own, placer.rollout(placer.electrostatic.start_up(own), prior, own)),
                seeds,
                torch.get_num_threads(),
            )
            played = list(tracked(screening, "Screening start-ups", len(seeds)))
            self.log.add(played)
            self.log.start_up = min(played, key=lambda entry: entry[1].score)[0] if played else self._seed
        return self._agent(self.placer, self.placer.electrostatic.start_up(self.log.start_up))

    def spent(self) -> int:
        """Return the episodes played, with those of a screening that is still to come."""
        return len(self.log.played) + (self._start_ups if self.log.start_up is None else 0)

    def sample(self, policy: nn.Module, budget: int) -> None:
        """Play until ``budget`` episodes are spent, learning nothing."""
        seeds = [derive_seed(self._seed, "sample", index) for index in range(self.spent(), budget)]
        agent = self.agent
        for start in tracked(range(0, len(seeds), _ROW), "Sampling placements"):
            self.enter(agent.play(policy, seeds[start : start + _ROW], explore=False))

    def enter(self, episodes: Iterable[Episode]) -> None:
        self.log.add((episode.seed, episode.outcome) for episode in episodes)


def pack_log(log: EpisodeLog) -> dict[str, Any]:
    """Return an episode log as the tensors and primitives that a checkpoint may hold."""
    best = None if log.best is None else torch.from_numpy(log.best)
    return {**vars(log), "played": sorted(log.played), "curve": list(log.curve), "best": best}


def unpack_log(state: dict[str, Any]) -> EpisodeLog:
    best = None if state["best"] is None else state["best"].cpu().numpy()
    return EpisodeLog(state["start_up"], set(state["played"]), list(state["curve"]), best, state["least"])
