from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pstl_lightning.placement import load_design
from pstl_lightning.placement.cost.proxy import proxy_cost, survey
from pstl_lightning.placement.design import pack_nets
from pstl_lightning.placement.generated import generate_design
from pstl_lightning.placement.placer import CONTROLS, Placer
from pstl_lightning.placement.placers import annealing as polishing
from pstl_lightning.placement.placers.annealing import polish, usual_sweeps
from tests.chip_samples import sample
from tests.placement.plain_cost import TURNS, plainly_legal


def placed(design):
    placer = Placer(design)
    guide = placer.electrostatic.start_up(0)
    return placer.rollout(guide, np.zeros((len(guide), len(CONTROLS))), 0).position


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(2, 8), st.sampled_from([0, 1, 12]))
def test_polish_lowers_the_cost_and_stays_legal(load, seed, hard, soft):
    made = sample(seed, hard, soft, turns=tuple(TURNS), fixed={"ram0"})
    made.nodes["ram0"] |= {"x": 12.0, "y": 12.0}
    design = load(made)
    start = placed(design)
    [end] = polish(design, start, 100, [seed])
    assert proxy_cost(design, end).proxy < proxy_cost(design, start).proxy
    assert plainly_legal(design, end)
    assert (end[design.netlist.fixed] == start[design.netlist.fixed]).all()


def test_incremental_maps_equal_a_fresh_evaluation(design, monkeypatch):
    try_moves, rounds = polishing.try_moves, []

    def checked(circuit, state, *others):
        try_moves(circuit, state, *others)
        fresh = survey(design, state.position)
        assert np.allclose(state.maps, fresh.maps, rtol=0, atol=1e-10)
        assert (state.routes.cells == fresh.routes.cells).all() and state.lengths == pytest.approx(
            fresh.lengths
        )
        rounds.append(state.position.tobytes())

    monkeypatch.setattr(polishing, "try_moves", checked)
    polish(design, placed(design), 100, [0])
    assert len(set(rounds)) > 20


def test_the_seed_decides_and_no_sweeps_change_nothing(design):
    start = placed(design)
    assert (polish(design, start, 0, [0])[0] == start).all()
    first, second = polish(design, start, 20, [1, 2], threads=2)
    assert (polish(design, start, 20, [2])[0] == second).all() and (first != second).any()


def test_a_toll_is_the_first_order_cost_of_a_route(design, monkeypatch):
    set_tolls, rises, paid = polishing.set_tolls, [], []

    def checked(circuit, state, hinge):
        def cost(maps):
            over, width = maps[:2] - hinge.level[0], hinge.width[0]
            rounded = np.where(abs(over) < width, (over + width) ** 2 / (4 * width), over.clip(0))
            return hinge.price[0] * rounded.sum()

        set_tolls(circuit, state, hinge)
        wires = state.maps - survey(unwired, state.position).maps
        rises.append((cost(state.maps + 1e-7 * wires) - cost(state.maps)) / 1e-7)
        paid.append(state.paid.sum())

    unwired = replace(design, netlist=replace(design.netlist, nets=pack_nets([], [])))
    monkeypatch.setattr(polishing, "set_tolls", checked)
    polish(design, placed(design), 20, [0])
    assert paid == pytest.approx(rises, rel=1e-4) and min(paid) > 0


def test_a_short_polish_of_ibm01_beats_its_given_placement(real_data):
    design = load_design(real_data / "chips/ibm01")
    [end] = polish(design, placed(design), 100, [0])
    assert proxy_cost(design, end).proxy < 0.93 < proxy_cost(design, design.netlist.position).proxy
    assert plainly_legal(design, end)


def test_a_design_with_huge_nets_gets_fewer_moves():
    design = generate_design(100, 900, seed=0)
    pins = [(node % 1000, 0.0, 0.0) for node in range(20_000)]
    few, many = (
        usual_sweeps(replace(design, netlist=replace(design.netlist, nets=pack_nets(nets, [1] * len(nets)))))
        for nets in ([pins[at : at + size] for at in range(0, len(pins), size)] for size in (500, 4))
    )
    assert 0 < few < many / 10
