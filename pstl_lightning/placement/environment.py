"""Macro placement as a Gymnasium environment, with Circuit Training's episodes and observations."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pstl_lightning.placement.design import MAX_GRID, Bools, Floats
from pstl_lightning.placement.legality import mark_allowed
from pstl_lightning.placement.observations import Observer
from pstl_lightning.placement.placer import EpisodeResult, Placer

Observation = dict[str, Any]


class PlacementEnv(gymnasium.Env[Observation, np.int64]):
    """Each step puts the centre of one hard macro, largest first, on the centre of a grid cell.

    An action is ``row * 128 + column`` in a grid of 128 x 128, with the design's own grid in its middle.
    The reward is 0 until the last step, and then minus the proxy cost. An action outside the mask, or a
    macro with no cell left, ends the episode with less than any finished placement gets.

    Example::

        env = PlacementEnv(Placer(load_design(Path("chips/ibm01"))))
        observation, _ = env.reset(seed=0)
        env.step(env.action_space.sample(mask=observation["mask"]))

    Args:
        placer: The design, and how its soft macros are placed.
        guide: The positions that unplaced macros show. The default is a start-up placement.
    """

    def __init__(self, placer: Placer, guide: Floats | None = None) -> None:
        self.placer, self.observer = placer, Observer(placer.design)
        self.guide = placer.electrostatic.start_up(0) if guide is None else guide
        canvas = placer.design.canvas
        self.window = tuple(
            slice((MAX_GRID - n) // 2, (MAX_GRID + n) // 2) for n in (canvas.rows, canvas.columns)
        )
        self.outcome: EpisodeResult | None = None
        self._position, self._step = self.guide.copy(), placer.grid.standing
        self._update_mask()

        example = self.observe()
        bounds = {"facts": example["facts"].max() + 1, "edge_weight": len(example["edges"]) + 1}
        self.action_space = spaces.Discrete(MAX_GRID**2)
        self.observation_space = spaces.Dict(
            {name: spaces.Box(0, float(high), example[name].shape) for name, high in bounds.items()},
            nodes=spaces.Box(-1, 2, example["nodes"].shape),
            edges=spaces.Box(0, len(example["nodes"]), example["edges"].shape, np.int64),
            current=spaces.Discrete(len(example["nodes"])),
            mask=spaces.MultiBinary(MAX_GRID**2),
        )

    @property
    def macros_left(self) -> int:
        """How many hard macros this episode has still to place."""
        return len(self.placer.grid.order) - self._step

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._step, self.outcome = self.guide.copy(), self.placer.grid.standing, None
        self._update_mask()
        return self.observe(), {}

    def step(self, action: np.int64 | int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Place the current macro. At the end, the info holds ``dead_end`` and, without one, the costs."""
        if self.outcome is not None:
            raise gymnasium.error.ResetNeeded("The episode is over. Call reset.")
        order = self.placer.grid.order
        allowed = 0 <= action < MAX_GRID**2 and self.action_masks()[action]
        if allowed:
            row, column = np.subtract(divmod(int(action), MAX_GRID), [side.start for side in self.window])
            self._position[order[self._step]] = (column + 0.5, row + 0.5) * self.placer.design.canvas.pitch
            self._step += 1
            self._update_mask()
        if allowed and self._allowed.any():
            return self.observe(), 0.0, False, False, {}
        self.outcome = self.placer.finish(self._position, self.macros_left)
        cost = self.outcome.cost
        info = {"dead_end": cost is None, **(cost._asdict() if cost else {})}
        return self.observe(), -self.outcome.score, True, False, info

    def action_masks(self) -> Bools:
        """Return which actions are allowed now."""
        mask = np.zeros((MAX_GRID, MAX_GRID), dtype=bool)
        mask[self.window] = self._allowed
        return mask.ravel()

    def observe(self) -> Observation:
        observer, order = self.observer, self.placer.grid.order
        return {
            "facts": observer.facts.copy(),
            "nodes": observer.nodes(self._position, order[: self._step]).clip(-1, 2),
            "edges": observer.edges.copy(),
            "edge_weight": observer.edge_weight.copy(),
            "current": observer.node_of[order[min(self._step, len(order) - 1)]],
            "mask": self.action_masks().astype(np.int8),
        }

    def _update_mask(self) -> None:
        design, order = self.placer.design, self.placer.grid.order
        self._allowed = np.zeros((design.canvas.rows, design.canvas.columns), dtype=bool)
        if self._step < len(order):
            mark_allowed(
                design.canvas,
                design.keepouts,
                design.netlist.outline,
                self._position,
                order,
                self._step,
                self._allowed,
            )
