import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.errors import InputError
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Kind
from pstl_lightning.placement.placer import CONTROLS, Placer
from tests.chip_samples import sample
from tests.placement.plain_cost import TURNS, plainly_legal


def prior(placer, seed=0):
    guide = placer.electrostatic.start_up(seed)
    return placer.rollout(guide, np.zeros((len(guide), len(CONTROLS))), seed)


@given(
    st.integers(0, 999), st.integers(1, 12), st.sampled_from([0, 12]), st.sampled_from([0, 0.3, 50, np.nan])
)
def test_any_controls_give_a_legal_placement(load, seed, hard, soft, scale):
    design = load(sample(seed, hard, soft, turns=tuple(TURNS), columns=16, rows=14))
    controls = scale * np.random.default_rng(seed).normal(size=(len(design.netlist.names), len(CONTROLS)))
    outcome = Placer(design).rollout(design.blank(), controls, seed)
    assert outcome.cost == proxy_cost(design, outcome.position)
    assert plainly_legal(design, outcome.position)


def test_macros_that_only_just_fit_are_packed(load):
    made = sample(hard=12, width=90.0, height=120.0, columns=9, rows=12)
    for index in range(12):
        made.nodes[f"ram{index}"] |= {"width": 30, "height": 30}
    design = load(made)
    assert plainly_legal(design, prior(Placer(design)).position)


@pytest.mark.parametrize("soft_placer", ["electrostatic", "force_directed"])
def test_soft_placers_untangle_a_mesh_and_move_nothing_else(load, soft_placer):
    made = sample(hard=1, soft=36, nets=0)
    for index in range(36):
        beside = [index + 1] * (index % 6 < 5) + [index + 6] * (index < 30)
        made.sinks[f"Grp_{index}/P0"] = [f"Grp_{other}/P1" for other in beside]
    for port, (corner, x, y) in enumerate([(0, 0, 0), (5, 80, 0), (30, 0, 63), (35, 80, 63)]):
        made.nodes[f"p[{port}]"] |= {"x": x, "y": y}
        made.sinks[f"p[{port}]"] = [f"Grp_{corner}/P2"]
    design = load(made)
    soft, start = design.netlist.kind == Kind.SOFT, prior(Placer(design)).position
    outcome = Placer(design, soft_placer).finish(start)
    assert (outcome.position[~soft] == start[~soft]).all()
    assert plainly_legal(design, outcome.position)
    scattered = np.where(soft[:, None], np.random.default_rng(0).uniform(*design.bounds), start)
    baseline = proxy_cost(design, scattered)
    assert outcome.cost.wirelength < 0.6 * baseline.wirelength and outcome.cost.proxy < baseline.proxy


def test_fixed_nodes_stay_and_given_positions_of_the_rest_are_not_used(load):
    made, outcomes = sample(fixed={"ram0", "Grp_0"}), []
    for _ in range(2):
        design = load(made)
        outcomes.append(prior(Placer(design)))
        fixed = design.netlist.fixed
        assert (outcomes[-1].position[fixed] == design.netlist.position[fixed]).all()
        for name in np.array(design.netlist.names)[~fixed]:
            made.nodes[name] |= {"x": 1.0, "y": 2.0}
    assert (outcomes[0].position == outcomes[1].position).all()


def test_a_design_without_nets_is_placed(load):
    design = load(sample(nets=0))
    assert plainly_legal(design, prior(Placer(design)).position)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (sample(width=12.0, height=12.0), r"'ram\d' is .* cannot fit on the canvas of 12 x 12"),
        (
            sample(hard=60),
            r"'ram\d+' cannot fit .* take 1\d\d% of the canvas of 80 x 63. Enlarge the canvas\.$",
        ),
        (sample(columns=2, rows=2), "cannot fit on any cell of the 2 x 2 grid.* more columns and rows"),
        (sample(hard=1, fixed={"ram0"}), "no movable hard macro"),
    ],
)
def test_macros_that_cannot_fit_are_named(load, made, message):
    with pytest.raises(InputError, match=message):
        Placer(load(made))
