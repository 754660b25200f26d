import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.placement import score_files
from pstl_lightning.placement.cost.proxy import Cost, proxy_cost
from tests.chip_samples import sample
from tests.placement.plain_cost import TURNS, plain_cost


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 12), st.integers(0, 3))
def test_cost_equals_the_plain_definition(load, seed, columns, rows, smoothing):
    made = sample(seed, turns=tuple(TURNS), columns=columns, rows=rows, smoothing=smoothing)
    design = load(made)
    assert proxy_cost(design, design.netlist.position) == pytest.approx(plain_cost(made), abs=1e-12)


@pytest.mark.parametrize(("x", "y"), [(30, 27), (70, 54), (30, 54), (-30, 27), (200, 200)])
def test_macros_on_cell_borders_and_off_the_canvas(load, x, y):
    made = sample(hard=2, routes=(1.5, 2.0, 50.0, 60.0))
    made.nodes["ram0"] |= {"x": x, "y": y, "width": 20, "height": 18}
    design = load(made)
    assert proxy_cost(design, design.netlist.position) == pytest.approx(plain_cost(made), abs=1e-12)


def test_positions_that_are_not_finite_never_reach_compiled_code(design):
    with pytest.raises(ValueError, match="finite"):
        proxy_cost(design, np.full_like(design.netlist.position, np.nan))


def test_costs_equal_the_reference_evaluator(real_data):
    chips = real_data / "chips"
    for name, known in json.loads((chips / "reference.json").read_text())["designs"].items():
        for plc, costs in known["placements"].items():
            found = score_files(chips / name, chips / name / plc)
            assert [found[key] for key in Cost._fields] == pytest.approx(
                [costs[key] for key in Cost._fields], abs=1e-9
            )
            assert found["legal"] or plc != "ongrid.plc"
