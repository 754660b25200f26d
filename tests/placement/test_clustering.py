import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.placement.design import Kind
from tests.chip_samples import sample


@given(st.integers(0, 999), st.integers(1, 80), st.integers(0, 100))
def test_clustering_keeps_area_macros_and_fixed_cells(load, seed, cells, nets):
    design = load(sample(seed, hard=2, soft=1, cells=cells + 1, nets=nets, fixed={"cell0"}))
    before, after = design.original, design.netlist
    assert Kind.CELL not in after.kind
    assert (after.kind == Kind.SOFT).sum() == 2 + -(-cells // 4)
    assert np.bincount(design.owner, before.area) == pytest.approx(after.area)
    kept = (before.kind != Kind.CELL) | before.fixed
    assert (after.position[design.owner[kept]] == before.position[kept]).all()
    assert (after.fixed[design.owner] == before.fixed).all()


def test_connected_cells_end_up_together_wherever_they_lie(load):
    made = sample(hard=1, soft=0, cells=24, nets=0)
    for index in range(24):
        made.nodes[f"cell{index}"] |= {"width": 1, "height": 1}
        made.sinks[f"cell{index}"] = [f"cell{other}" for other in range(index % 6, 24, 6) if other != index]
    made.sinks["p[0]"] = ["cell0", "cell6"]
    design = load(made)
    owners = design.owner[design.original.kind == Kind.CELL].reshape(4, 6)
    assert (owners == owners[0]).all() and len(set(owners[0])) == 6
    assert design.netlist.nets.node.tolist() == [0, owners[0, 0]]
