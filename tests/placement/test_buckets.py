from dataclasses import replace

import numpy as np
import pytest

from pstl_lightning.placement.buckets import file_macro, new_buckets
from pstl_lightning.placement.design import Keepouts
from pstl_lightning.placement.generated import generate_design
from pstl_lightning.placement.legality import collides
from pstl_lightning.placement.rollout import GridPlacer
from tests.placement.plain_cost import plainly_legal


@pytest.mark.parametrize("halo", [0.0, 7.0])
def test_buckets_find_every_collision_after_many_moves(halo):
    design = replace(generate_design(80, 0, seed=0), keepouts=Keepouts(halo))
    random, buckets, outline = np.random.default_rng(0), new_buckets(design), design.netlist.outline
    position, verdicts = random.uniform(*design.bounds), []
    for node in range(80):
        file_macro(buckets, position, node)
    for node in random.integers(80, size=1500):
        position[node] = random.uniform(*design.bounds)[node]
        file_macro(buckets, position, node)
        near = (abs(position - position[node]) < (outline + outline[node]) / 2 + halo).all(axis=1)
        verdicts.append(near[:80].sum() > 1)
        found = collides(design.canvas, design.keepouts, outline, position, buckets, node, *position[node])
        assert found == verdicts[-1]
    assert 0 < sum(verdicts) < len(verdicts)


def test_hundreds_of_macros_land_legally_and_near_their_guide():
    design = generate_design(400, 0, seed=0)
    guide = np.where(
        design.netlist.fixed[:, None], design.blank(), np.random.default_rng(0).uniform(*design.bounds)
    )
    position, left = GridPlacer(design).place(guide, np.tile([1.0, 0.0, 0.0], (len(guide), 1)))
    assert not len(left) and plainly_legal(design, position)
    assert np.hypot(*(position - guide)[:400].T).mean() < design.netlist.outline[:400].mean()
