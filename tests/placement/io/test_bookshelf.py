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


def changed(folder, **replacements):
    texts = {suffix: BOOKSHELF[suffix].replace(*pair) for suffix, pair in replacements.items()}
    return write_bookshelf(folder, **texts)


def test_a_cell_of_two_rows_is_a_standard_cell(tmp_path):
    netlist, _ = read_bookshelf(changed(tmp_path, nodes=("a 20 100", "a 20 200")))
    assert netlist.kind[:3].tolist() == [Kind.HARD, Kind.HARD, Kind.CELL]


def test_offsets_in_percent_are_of_the_nodes_size(tmp_path):
    netlist, _ = read_bookshelf(changed(tmp_path, nets=("100 -50", "%50 %-10")))
    assert netlist.nets.offset[0].tolist() == [2, -0.3]


@pytest.mark.parametrize(("node", "mark"), [("terminal_NI", "/FIXED"), ("terminal", "/FIXED_NI")])
def test_a_macro_may_lie_under_a_terminal_ni(tmp_path, node, mark):
    nodes, pl = ("200 200 terminal", f"2000 1000 {node}"), ("1800 1000 : N /FIXED", f"100 200 : N {mark}")
    design = load_design(aux := changed(tmp_path, nodes=nodes, pl=pl))
    assert score_files(aux, tmp_path / "tiny.pl")["legal"] and len(Placer(design).grid.order) == 2
    write_pl(tmp_path / "out.pl", design, design.netlist.position)
    assert (tmp_path / "out.pl").read_text().endswith("block 100 200 : N /FIXED_NI\n")


def test_a_wide_cell_in_the_bottom_row_is_legal_though_its_cluster_overhangs(tmp_path):
    pl = ("600 700 : N\nb 700 700 : N\nc 800 700", "1200 200 : N\nb 1220 200 : N\nc 2060 200")
    aux = changed(tmp_path, nodes=("b 40 100", "b 800 100"), pl=pl)
    assert score_files(aux, tmp_path / "tiny.pl")["legal"]


def test_macros_that_are_all_terminals_can_be_freed(tmp_path):
    nodes = BOOKSHELF["nodes"].replace(" 300\n", " 300 terminal\n").replace("Terminals : 2", "Terminals : 4")
    with pytest.raises(InputError, match="unfix_macros: true"):
        Placer(load_design(aux := write_bookshelf(tmp_path, nodes=nodes)))
    design = load_design(aux, unfix_macros=True)
    assert np.array(design.netlist.names)[design.netlist.fixed].tolist() == ["pad"]
    assert len(Placer(design).grid.order) == 3
