"""Circuit Training's two files."""

import gzip
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pstl_lightning.errors import InputError
from pstl_lightning.placement import load_design, score_files
from pstl_lightning.placement.design import Kind
from pstl_lightning.placement.io.plc import write_plc
from tests.chip_samples import sample
from tests.placement.plain_cost import TURNS

SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "comments": lambda text: text.replace("\n", " # caf\xe9 }\n\n").encode("latin-1"),
    "no last line end": lambda text: text.rstrip().encode(),
}


def score(folder):
    return score_files(folder / "netlist.pb.txt", folder / "initial.plc")


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_score_the_same_however_they_are_saved(tmp_path, form):
    expected = score(sample().write(tmp_path))
    for path in list(tmp_path.iterdir()):
        path.write_bytes(SAVED_AS[form](path.read_text()))
    assert score(tmp_path) == expected


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: " ".join(text.split("\n")[1:]),
        lambda text: text.replace('"', "'").replace(" {", ": {"),
        lambda text: re.sub(r"(key: .*)\n(.*\n.*\n.*)", r"\2 \1", text),
        lambda text: 'node { name: "__metadata__" attr { key: "a" value { f: 2 } } }\n' + text,
        lambda text: text.replace('"MACRO', '"macro'),
    ],
    ids=["one line", "colons and quotes", "value before key", "metadata", "letter case"],
)
def test_other_spellings_of_a_netlist_mean_the_same(tmp_path, rewrite):
    expected = score(sample().write(tmp_path))
    (tmp_path / "netlist.pb.txt").write_text(rewrite(sample().graphdef()))
    assert score(tmp_path) == expected


@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 5), st.integers(0, 3))
def test_a_written_placement_reads_back_exactly(tmp_path_factory, seed, hard, soft, ports):
    made = sample(seed, hard, soft, ports, turns=tuple(TURNS), fixed={"ram0"})
    folder = made.write(tmp_path_factory.mktemp("chip"))
    design = load_design(folder)
    assert np.bincount(design.netlist.kind, minlength=3).tolist() == [hard, soft, ports]
    position = np.random.default_rng(seed).uniform(-1, 90, design.netlist.position.shape)
    write_plc(folder / "out.plc", design, position)
    again = load_design(folder, folder / "out.plc")
    assert again.canvas == design.canvas
    assert (again.netlist.position == position).all()
    assert (again.netlist.orientation == design.netlist.orientation).all()
    assert again.netlist.fixed.tolist() == [name[0] == "p" or name == "ram0" for name in design.netlist.names]


@given(st.sampled_from(["netlist.pb.txt", "initial.plc"]), st.floats(0, 1), st.booleans())
def test_a_truncated_file_is_refused_by_name(tmp_path_factory, name, share, zipped):
    folder = sample().write(tmp_path_factory.mktemp("chip"))
    data = gzip.compress((folder / name).read_bytes()) if zipped else (folder / name).read_bytes()
    # A .plc that is cut within its header is one that lists no nodes, which is allowed.
    first = data.index(b"\n0 ") + 2 if name.endswith("plc") and not zipped else 2
    (folder / name).write_bytes(data[: first + int(share * (len(data) - first - 2))])
    with pytest.raises(InputError, match=re.escape(str(folder))):
        score(folder)


@given(
    st.sampled_from(["netlist.pb.txt", "initial.plc"]), st.floats(0, 1), st.text('-9e"{}#: \n\0x', max_size=4)
)
def test_a_damaged_file_gives_a_score_or_an_input_error(tmp_path_factory, name, share, junk):
    folder = sample().write(tmp_path_factory.mktemp("chip"))
    text = (folder / name).read_text()
    cut = int(share * len(text))
    (folder / name).write_text(text[:cut] + junk + text[cut + 2 :])
    try:
        assert np.isfinite(score(folder)["proxy"])
    except InputError as error:
        assert str(folder) in str(error)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "netlist.pb.txt",
            'input: "',
            'input: "lost',
            r"netlist.pb.txt, line \d+, node .* unknown pin 'lost",
        ),
        (
            "netlist.pb.txt",
            'placeholder: "ram0"',
            'placeholder: "rom"',
            "'ram0/P0' is a pin of the unknown macro 'rom'",
        ),
        ("netlist.pb.txt", '"width"', '"wide"', "'ram0' has no width"),
        ("netlist.pb.txt", '"PORT"', '"DOOR"', r"line 2, node 'p\[0\]' has type 'DOOR'"),
        ("netlist.pb.txt", 'name: "p[1]"', 'name: "p[0]"', "a name of its own"),
        ("netlist.pb.txt", "f: 0.0", "f: nan", "'nan' is not a finite number"),
        (
            "initial.plc",
            "\n4 ",
            "\n5 ",
            "initial.plc, line 10: the netlist has no macro, cell or port with index 5",
        ),
        ("initial.plc", "\n1 ", "\n0 ", "line 7: .* is placed twice"),
        ("initial.plc", "\n0 0.0", "\n0 0,0", "line 6: '0,0' is not a finite number"),
        ("initial.plc", " N ", " R90 ", "'R90' is no orientation"),
        ("initial.plc", "Columns : 8", "Columns : 800", "line 1: columns must be a whole number, 1 to 128"),
        ("initial.plc", "Width : 80.0", "Width : 0", "line 2: width must be positive"),
        ("initial.plc", "# Width", "# Size", "does not give the size of the canvas"),
    ],
)
def test_errors_name_the_file_and_the_line_or_node(tmp_path, name, old, new, message):
    path = sample().write(tmp_path) / name
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        score(tmp_path)


@pytest.mark.parametrize("other", [{"hard": 7}, {"soft": 11}, {"ports": 5}])
def test_the_plc_of_another_design_is_refused(tmp_path, other):
    sample().write(tmp_path)
    (tmp_path / "initial.plc").write_text(sample(**other).plc())
    with pytest.raises(InputError, match=r"initial\.plc.* design"):
        score(tmp_path)


def test_a_plc_may_give_only_the_canvas(tmp_path):
    made = sample()
    (made.write(tmp_path) / "initial.plc").write_text("#Width: 80 Height:63\n")
    design = load_design(tmp_path, canvas={"rows": 9, "columns": 32})
    assert design.canvas == (80, 63, 32, 9, 70.33, 74.51, 51.79, 51.79, 5)
    assert design.netlist.position[4].tolist() == [made.nodes["ram0"]["x"], made.nodes["ram0"]["y"]]
    assert (design.netlist.fixed == (design.netlist.kind == Kind.PORT)).all()


def test_a_design_is_named_after_its_file_or_else_its_folder(tmp_path):
    folder = sample().write(tmp_path / "cpu v1.2")
    assert load_design(folder).name == "cpu v1.2"
    assert load_design((folder / "netlist.pb.txt").rename(folder / "gpu.v3.pb.txt")).name == "gpu.v3"


def test_missing_and_swapped_files_are_explained(tmp_path):
    with pytest.raises(InputError, match="holds no netlist"):
        load_design(tmp_path)
    sample().write(tmp_path)
    with pytest.raises(InputError, match="is not a netlist"):
        score_files(tmp_path / "initial.plc", tmp_path / "netlist.pb.txt")
    (tmp_path / "initial.plc").unlink()
    with pytest.raises(InputError, match=r"needs one \.plc file"):
        load_design(tmp_path)
    with pytest.raises(InputError, match=r"Cannot read .*initial\.plc"):
        score(tmp_path)


@pytest.mark.parametrize("box", ["{0.0 0.0} {90.0 70.5}", "{0.0 0.0 90 70.5}"])
def test_the_netlists_comments_may_give_the_canvas(tmp_path, box):
    (tmp_path / "netlist.pb.txt").write_text(
        f"# FP bbox: {box}\n# Columns : 9  Rows : 5\n{sample().graphdef()}"
    )
    assert load_design(tmp_path).canvas[:4] == (90, 70.5, 9, 5)
    (tmp_path / "initial.plc").write_text(sample().plc())
    assert load_design(tmp_path).canvas[:4] == (80, 63, 8, 7)
