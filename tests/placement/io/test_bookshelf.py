import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.errors import InputError
from pstl_lightning.placement import load_design, score_files
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.design import Kind
from pstl_lightning.placement.io.bookshelf import read_bookshelf, write_pl
from pstl_lightning.placement.io.plc import write_plc
from pstl_lightning.placement.placer import Placer
from tests.chip_samples import BOOKSHELF, write_bookshelf


def test_nodes_nets_and_rows_are_read_in_microns(tmp_path):
    netlist, canvas = read_bookshelf(write_bookshelf(tmp_path))
    assert canvas == {"width": 20, "height": 10}
    assert netlist.kind.tolist() == [Kind.HARD] * 2 + [Kind.CELL] * 3 + [Kind.PORT, Kind.HARD]
    assert netlist.fixed.tolist() == [False] * 5 + [True] * 2
    assert netlist.position[[0, 6]].tolist() == [[2, 1.5], [18, 9]]
    assert [netlist.names[node] for node in netlist.nets.node] == ["ram", "a", "rom", "pad", "b", "c", "a"]
    assert netlist.turned_nets.offset[:3].tolist() == [[1, -0.5], [0, 0], [0, -0.25]]
    assert netlist.nets.weight.tolist() == [1, 2.5, 1]


def test_the_grid_is_the_coarsest_that_wastes_little_room(tmp_path):
    nodes = (
        BOOKSHELF["nodes"]
        .replace("400 300", "90 300")
        .replace("rom 300", "rom 90")
        .replace("block 200", "block 90")
    )
    # Two cells of 20 / 38 microns are the first to hold a macro of 0.9 with under a fifth to spare.
    assert load_design(write_bookshelf(tmp_path, nodes=nodes)).canvas.columns == 38


def test_gzipped_files_and_tight_colons_read_the_same(tmp_path):
    aux = write_bookshelf(tmp_path)
    expected = score_files(aux, tmp_path / "tiny.pl")
    for suffix in ("nodes", "nets", "scl"):
        (tmp_path / f"tiny.{suffix}").unlink()
        (tmp_path / f"tiny.{suffix}.gz").write_bytes(
            gzip.compress(BOOKSHELF[suffix].replace(" : ", ":").encode())
        )
    assert score_files(aux, tmp_path / "tiny.pl") == expected


@given(st.integers(0, 999))
def test_both_written_forms_score_what_was_placed(tmp_path_factory, seed):
    aux = write_bookshelf(tmp_path_factory.mktemp("chip"))
    design = load_design(aux)
    position = np.random.default_rng(seed).uniform(*design.bounds)
    write_plc(aux.with_name("out.plc"), design, position)
    write_pl(aux.with_name("out.pl"), design, position)
    assert score_files(aux, aux.with_name("out.plc"))["proxy"] == proxy_cost(design, position).proxy
    assert load_design(aux, aux.with_name("out.pl")).netlist.position == pytest.approx(position, abs=1e-12)


@given(st.sampled_from(["nodes", "nets", "pl", "scl"]), st.floats(0, 1))
def test_a_file_that_lost_its_last_lines_is_refused_by_name(tmp_path_factory, suffix, share):
    text = BOOKSHELF[suffix]
    cut = text[: int(share * text.rindex("\n", 0, -1))]
    with pytest.raises(InputError, match=rf"tiny\.{suffix}"):
        load_design(write_bookshelf(tmp_path_factory.mktemp("chip"), **{suffix: cut}))


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("nets", " pad B", " door B", "tiny.nets, line 10: the design has no node 'door'"),
        ("nets", "NetDegree : 3", "NetDegree : 4", "line 4: the net should have 4 pins, but 3 follow"),
        ("nodes", "rom 300", "ram 300", "line 6: 'ram' is listed twice"),
        ("pl", ": FS", ": sideways", "tiny.pl, line 3: expected"),
        ("aux", " tiny.scl", "", r"names no \.scl file"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, suffix, old, new, message):
    with pytest.raises(InputError, match=message):
        load_design(write_bookshelf(tmp_path, **{suffix: BOOKSHELF[suffix].replace(old, new)}))


def test_flat_ibm01_has_the_macros_of_the_clustered_one(real_data):
    flat, clustered = (load_design(real_data / "chips" / name) for name in ("ibm01/bookshelf", "ibm01"))
    assert (len(flat.original.names), len(flat.original.nets.weight)) == (12752, 14111)
    assert flat.canvas.extent == pytest.approx(clustered.canvas.extent)
    assert len(Placer(flat).grid.order) == 246, "they fit on the grid that was chosen"
    areas = [np.sort(design.netlist.area[design.netlist.hard]) for design in (flat, clustered)]
    assert areas[0] == pytest.approx(areas[1], rel=1e-4)
    assert flat.netlist.nets.weight.sum() < 1.1 * clustered.netlist.nets.weight.sum()
