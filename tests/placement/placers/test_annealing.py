import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pstl_lightning.placement import load_design
from pstl_lightning.placement.cost.proxy import proxy_cost, survey
from pstl_lightning.placement.placer import CONTROLS, Placer
from pstl_lightning.placement.placers import annealing as polishing
from pstl_lightning.placement.placers.annealing import polish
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
    end = polish(design, start, 100, seed)
    assert proxy_cost(design, end).proxy < proxy_cost(design, start).proxy
    assert plainly_legal(design, end)
    assert (end[design.netlist.fixed] == start[design.netlist.fixed]).all()


def test_incremental_maps_equal_a_fresh_evaluation(design, monkeypatch):
    try_moves, rounds = polishing.try_moves, []

    def checked(circuit, state, *others):
        try_moves(circuit, state, *others)
        fresh = survey(design, state.position)
        assert np.allclose(state.maps, fresh.maps, rtol=0, atol=1e-10)
        assert (state.cells == fresh.cells).all() and state.lengths == pytest.approx(fresh.lengths)
        rounds.append(state.position.tobytes())

    monkeypatch.setattr(polishing, "try_moves", checked)
    polish(design, placed(design), 100, 0)
    assert len(set(rounds)) > 20


def test_the_seed_decides_and_no_sweeps_change_nothing(design):
    start = placed(design)
    assert (polish(design, start, 0, 0) == start).all()
    assert (polish(design, start, 20, 1) == polish(design, start, 20, 1)).all()
    assert (polish(design, start, 20, 1) != polish(design, start, 20, 2)).any()


def test_a_short_polish_of_ibm01_beats_its_given_placement(real_data):
    design = load_design(real_data / "chips/ibm01")
    end = polish(design, placed(design), 100, 0)
    assert proxy_cost(design, end).proxy < 0.93 < proxy_cost(design, design.netlist.position).proxy
    assert plainly_legal(design, end)
