"""How each placement policy plays episodes on a design, and how it rates their actions afterwards."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from pstl_lightning.networks.grid_policy import EdgeGraph
from pstl_lightning.placement.design import MAX_GRID, Floats
from pstl_lightning.placement.environment import Observation, PlacementEnv
from pstl_lightning.placement.observations import TRAITS, describe
from pstl_lightning.placement.placer import CONTROLS, FORCE_CONTROLS, EpisodeResult, Placer
from pstl_lightning.threads import in_threads

# The spread of the exploring noise on every control, and the share in it of each of TRAITS.
SPREAD = 0.2
SHARES = np.array([1.5, 0.6, 1.0, 1.0, 0.5, 0.3, 0.3])


class Episode(NamedTuple):
    seed: int
    outcome: EpisodeResult
    steps: list[Any]
    """What the agent needs to rate each action again. Empty unless the episode explored."""


class Rating(NamedTuple):
    """Per step. ``log_prob`` is (steps, choices): PPO clips the ratio of each choice on its own."""

    log_prob: Tensor
    entropy: Tensor
    value: Tensor


class Agent(ABC):
    """One design, from the start-up placement ``guide``."""

    def __init__(self, placer: Placer, guide: Floats) -> None:
        self.placer, self.guide = placer, guide

    @abstractmethod
    def play(self, policy: nn.Module, seeds: Sequence[int], explore: bool) -> list[Episode]:
        """Play an episode per seed. All of an episode's random numbers come from its seed."""

    @abstractmethod
    def rate(self, policy: nn.Module, steps: Sequence[Any]) -> Rating:
        """Rate steps of episodes that explored."""


class MapAgent(Agent):
    """An episode is one step, in which the policy chooses every macro's controls for the compiled rollout.

    One reward cannot credit thousands of independent draws, so exploring draws a few numbers per episode and
    macros with like features get like noise (state-dependent exploration). Seeds ``2k`` and ``2k + 1`` differ
    only in the sign of that noise.
    """

    def __init__(self, placer: Placer, guide: Floats) -> None:
        super().__init__(placer, guide)
        netlist = placer.design.netlist
        prior = placer.rollout(guide, np.zeros((len(guide), len(CONTROLS))), seed=0)
        self._graph = describe(placer.design, prior.position)
        basis = self._graph.features * np.tile(SHARES, self._graph.features.shape[1] // len(TRAITS))
        self._basis = basis / np.linalg.norm(basis, axis=1, keepdims=True).clip(1e-9)
        self._macros = np.flatnonzero(basis.any(axis=1))
        self._heeded = netlist.hard[self._macros, None] | (np.arange(len(CONTROLS)) < FORCE_CONTROLS)

    def play(self, policy: nn.Module, seeds: Sequence[int], explore: bool) -> list[Episode]:
        with torch.no_grad():
            means = policy(*_tensors(policy, *self._graph))[0].float().cpu().numpy().astype(np.float64)

        def play_one(seed: int) -> Episode:
            controls = means
            if explore:
                draws = np.random.default_rng([seed // 2, 1]).normal(
                    size=(self._basis.shape[1], len(CONTROLS))
                )
                controls = means + (-1) ** (seed % 2) * self._basis @ draws * SPREAD
            outcome = self.placer.rollout(self.guide, controls, seed // 2 if explore else seed)
            return Episode(seed, outcome, [controls[self._macros]] if explore else [])

        return list(in_threads(play_one, seeds, torch.get_num_threads()))

    def rate(self, policy: nn.Module, steps: Sequence[Any]) -> Rating:
        means, value = policy(*_tensors(policy, *self._graph))
        chosen, macros, precision = _tensors(policy, np.stack(steps), self._macros, self._heeded / SPREAD**2)
        log_prob = -0.5 * ((chosen - means.index_select(0, macros)) ** 2 * precision).sum(dim=2)
        return Rating(log_prob, log_prob.new_zeros(len(steps)), value.expand(len(steps)))


class GridAgent(Agent):
    """Episodes go in step, with one forward pass for the next macro of all. The cell is always sampled."""

    def __init__(self, placer: Placer, guide: Floats) -> None:
        super().__init__(placer, guide)
        self._env = PlacementEnv(placer, guide)
        self._graphs: dict[torch.device, tuple[Tensor, EdgeGraph]] = {}

    def play(self, policy: nn.Module, seeds: Sequence[int], explore: bool) -> list[Episode]:
        live = games = [_Game(self._env, seed) for seed in seeds]
        while live:
            with torch.no_grad():
                logits = self._logits(policy, [game.state for game in live])[0].cpu().numpy()
            # Only the last step, which places the soft macros, is worth a thread.
            threads = torch.get_num_threads() if live[0].env.macros_left == 1 else 1
            turns = list(zip(live, logits, strict=True))
            list(in_threads(lambda turn: turn[0].step(turn[1]), turns, threads))
            live = [game for game in live if game.env.outcome is None]
        return [game.episode(explore) for game in games]

    def rate(self, policy: nn.Module, steps: Sequence[Any]) -> Rating:
        logits, value = self._logits(policy, [step[:-1] for step in steps])
        choice, cells = Categorical(logits=logits), logits.new_tensor([step[-1] for step in steps]).long()
        return Rating(choice.log_prob(cells)[:, None], choice.entropy(), value)

    def _logits(self, policy: nn.Module, states: Sequence[Any]) -> tuple[Tensor, Tensor]:
        nodes, current, mask = _tensors(policy, *map(np.stack, zip(*states, strict=True)))
        if nodes.device not in self._graphs:
            observer = self._env.observer
            with torch.inference_mode(False):
                facts, edges, weight = _tensors(policy, observer.facts, observer.edges, observer.edge_weight)
                self._graphs[nodes.device] = facts, EdgeGraph(nodes.shape[1], edges, weight)
        logits, value = policy(*self._graphs[nodes.device], nodes, current, self._env.window)
        return logits.float().masked_fill(~mask, -1e9).flatten(1), value


class _Game:
    """One episode of a copy of the environment."""

    def __init__(self, env: PlacementEnv, seed: int) -> None:
        self.env, self._seed, self._random = copy(env), seed, np.random.default_rng(seed)
        self._steps: list[Any] = []
        self._see(self.env.reset()[0])

    def _see(self, seen: Observation) -> None:
        mask = seen["mask"].reshape(MAX_GRID, MAX_GRID)[self.env.window].astype(bool)
        self.state = seen["nodes"], seen["current"], mask

    def step(self, logits: Floats) -> None:
        """Sample a cell and take it."""
        (rows, columns), mask = self.env.window, self.state[-1]
        # The same noise for every candidate of a search, even one whose logits overflow.
        noisy = np.nan_to_num(logits).clip(-1e30, 1e30) + self._random.gumbel(size=mask.size)
        cell = int(np.where(mask.ravel(), noisy, -np.inf).argmax())
        self._steps.append((*self.state, cell))
        row, column = divmod(cell, mask.shape[1])
        self._see(self.env.step((rows.start + row) * MAX_GRID + columns.start + column)[0])

    def episode(self, explored: bool) -> Episode:
        assert self.env.outcome is not None
        return Episode(self._seed, self.env.outcome, self._steps if explored else [])


def _tensors(policy: nn.Module, *arrays: Any) -> list[Tensor]:
    like = next(policy.parameters())
    tensors = map(torch.from_numpy, arrays)
    return [tensor.to(like if tensor.is_floating_point() else like.device) for tensor in tensors]
