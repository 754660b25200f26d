"""An episode from start to score: what the environment and the compiled rollout share."""

from typing import Literal, NamedTuple

import numpy as np

from pstl_lightning.errors import InputError
from pstl_lightning.placement.cost.proxy import Cost, proxy_cost
from pstl_lightning.placement.design import Design, Floats, Kind
from pstl_lightning.placement.legality import off_blockages
from pstl_lightning.placement.placers.electrostatic import Electrostatic, Forces
from pstl_lightning.placement.placers.force_directed import force_directed
from pstl_lightning.placement.rollout import GridPlacer

SoftPlacer = Literal["electrostatic", "force_directed"]

# What a policy sets for each macro; all zeros is the untrained prior. The first three are logarithms of
# factors on the electrostatic forces. The last three weigh the maps, so only hard macros have them.
CONTROLS = ("charge", "pull_x", "pull_y", "distance", "wirelength", "density")
FORCE_CONTROLS = 3
# With these gains, the same change to any control matters about as much.
GAINS = np.array([0.5, 1.0, 1.0, 1.5, 0.5, 4.0])
JITTER = 0.2  # in grid cells


class EpisodeResult(NamedTuple):
    """``score`` is minus the reward. ``cost`` is None after a dead end."""

    position: Floats
    cost: Cost | None
    score: float


class Placer:
    """Plays episodes on one design, never looking at where its files put the movable macros.

    Raises:
        InputError: If there is nothing to place, or the macros cannot fit.
    """

    def __init__(self, design: Design, soft_placer: SoftPlacer = "electrostatic") -> None:
        if soft_placer not in ("electrostatic", "force_directed"):
            raise InputError(f"soft_placer is {soft_placer!r}. Choose electrostatic or force_directed.")
        self.design, self.soft_placer = design, soft_placer
        self.grid = GridPlacer(design)
        scattered = np.random.default_rng(0).uniform(*design.bounds)
        scattered = np.where(design.netlist.fixed[:, None], design.netlist.position, scattered)
        self._check_fit(scattered)
        self.electrostatic = Electrostatic(design)
        # Circuit Training's 4 is less than a poor placement of a congested design costs.
        self.ceiling = max(4.0, 2 * proxy_cost(design, scattered).proxy)

    def rollout(self, guide: Floats, controls: Floats, seed: int) -> EpisodeResult:
        """Play a whole episode from a start-up placement, under ``controls`` (nodes, CONTROLS)."""
        design = self.design
        shake = np.random.default_rng(seed).normal(0, JITTER, guide.shape) * design.canvas.pitch
        charge, pull_x, pull_y, distance, wirelength, density = (
            np.nan_to_num(controls).clip(-2, 2) * GAINS
        ).T
        forces = Forces(np.exp(charge), np.exp(np.column_stack([pull_x, pull_y])))
        guide = self.electrostatic.refine(guide + shake * ~design.netlist.fixed[:, None], forces)
        # Untrained, a macro goes near the guide and likes to stand beside others.
        weights = np.column_stack([np.exp(distance), wirelength.clip(0), density - 2])
        position, left = self.grid.place(guide, weights)
        return self.finish(position, len(left), forces)

    def finish(self, position: Floats, unplaced: int = 0, forces: Forces | None = None) -> EpisodeResult:
        """Place the soft macros and score the episode. No finished one scores above ``ceiling``."""
        if unplaced:
            return EpisodeResult(position, None, self.ceiling + unplaced / len(self.grid.order))
        if self.soft_placer == "electrostatic":
            position = self.electrostatic.settle(position, forces)
        else:
            position = force_directed(self.design, position)
        position = off_blockages(self.design, position)
        cost = proxy_cost(self.design, position)
        return EpisodeResult(position, cost, min(cost.proxy, self.ceiling))

    def _check_fit(self, guide: Floats) -> None:
        design, grid = self.design, self.grid
        netlist, canvas = design.netlist, design.canvas
        if grid.standing == len(grid.order):
            remedy = "Set unfix_macros: true to place its fixed ones" if grid.standing else "Choose another"
            raise InputError(f"{design.name} has no movable hard macro. {remedy}.")
        size = f"{canvas.width:g} x {canvas.height:g}"
        large = (netlist.outline > canvas.extent).any(axis=1) & ~netlist.fixed & (netlist.kind != Kind.PORT)
        if large.any():
            width, height = netlist.outline[large.argmax()]
            raise InputError(
                f"{design.name}: {netlist.names[large.argmax()]!r} is {width:g} x {height:g} and cannot fit "
                f"on the canvas of {size}. Enlarge the canvas."
            )
        left = grid.place(guide, np.tile([1.0, 0.0, 0.0], (len(guide), 1)))[1]
        if len(left):
            share = netlist.area[netlist.hard].sum() / canvas.extent.prod()
            remedies = ["Enlarge the canvas", *["give it more columns and rows"] * int(share <= 1)]
            remedies += ["lower the halo"] * bool(design.keepouts.halo)
            remedies += ["remove blockages"] * bool(len(design.keepouts.blockages))
            raise InputError(
                f"{design.name}: {netlist.names[left[0]]!r} cannot fit on any cell of the {canvas.columns} x "
                f"{canvas.rows} grid. The hard macros take {share:.0%} of the canvas of {size}. "
                f"{', or '.join(remedies)}."
            )
