"""Blockages, halos and verdicts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pstl_lightning.errors import InputError
from pstl_lightning.placement import load_design, score_files
from pstl_lightning.placement.cost.proxy import survey
from pstl_lightning.placement.environment import PlacementEnv
from pstl_lightning.placement.io.plc import write_plc
from pstl_lightning.placement.placer import CONTROLS, Placer
from pstl_lightning.placement.placers.annealing import polish
from tests.chip_samples import sample


def write(folder, made, comments="", into="initial.plc"):
    path = made.write(folder) / into
    path.write_text(comments + path.read_text())
    return folder


def in_a_row(**moved):
    made = sample(hard=2, soft=1)
    for node, x in ({"ram0": 10, "ram1": 40, "Grp_0": 60} | moved).items():
        made.nodes[node] |= {"x": x, "y": 30, "width": 10, "height": 10}
    return made


@pytest.mark.parametrize(
    ("moved", "comments", "reason"),
    [
        ({"ram1": 20}, "", None),
        ({"ram1": 19.99}, "", "'ram0' overlaps 'ram1'"),
        ({"ram1": 76}, "", "'ram1' is not wholly on the canvas"),
        ({"Grp_0": 10}, "", None),
        ({"Grp_0": 1}, "", None),
        ({"Grp_0": -1}, "", "'Grp_0' is not wholly on the canvas"),
        ({}, "# Blockage : 15 0 35 63 1.0\n", None),
        ({}, "# Blockage : 15 0 36 63 0.1\n", "'ram1' lies on the blockage from (15, 0) to (36, 63)"),
        ({}, "# Blockage : 50 0 80 63 0.1\n", None),
        ({}, "#blockage: 50 0 80 63\n", "'Grp_0' lies on the blockage from (50, 0) to (80, 63)"),
        ({}, "# Halo : 20\n", None),
        ({}, "# Halo : 21\n", "'ram0' is within the halo of 21 around 'ram1'"),
    ],
)
@pytest.mark.parametrize("into", ["initial.plc", "netlist.pb.txt"])
def test_an_illegal_placement_gets_its_reason(tmp_path, moved, comments, reason, into):
    found = score_files(write(tmp_path, in_a_row(**moved), comments, into), tmp_path / "initial.plc")
    assert (found["legal"], found.get("reason")) == (reason is None, reason)


def test_a_blockage_adds_its_rate_to_the_density_of_the_cells_that_it_covers(tmp_path):
    free = load_design(write(tmp_path, sample()))
    blocked = load_design(write(tmp_path, sample(), "# Blockage : 5 9 20 18 0.5\n"))
    added = survey(blocked, free.netlist.position).density - survey(free, free.netlist.position).density
    expected = np.zeros((7, 8))
    expected[1, :2] = 0.25, 0.5
    assert added == pytest.approx(expected)
    assert blocked.fingerprint != free.fingerprint


@pytest.mark.parametrize("line", ["1 2 3", "9 0 5 5 1", "0 0 5 5 2", "0 0 5 x 1"])
def test_a_malformed_blockage_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(InputError, match=r"initial\.plc, line 2: "):
        load_design(write(tmp_path, sample(), f"\n# Blockage : {line}\n"))


@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from(["electrostatic", "force_directed"]))
def test_placing_and_polishing_respect_keepouts_and_write_them_back(tmp_path_factory, seed, soft_placer):
    boxes = [(0, 0, 30, 20, 1), (30, 0, 45, 20, 1), (0, 20, 2, 63, 0.1)]
    comments = "".join(f"# Blockage : {' '.join(map(str, box))}\n" for box in boxes)
    folder = write(tmp_path_factory.mktemp("chip"), sample(seed, hard=4, columns=16, rows=14), comments)
    design = load_design(folder, halo=3)
    placer, netlist = Placer(design, soft_placer), design.netlist
    start = placer.rollout(design.blank(), np.zeros((len(netlist.names), len(CONTROLS))), seed).position
    for position in (start, *polish(design, start, 60, [seed])):
        low, high = (position[netlist.hard] + sign * netlist.outline[netlist.hard] / 2 for sign in (-1, 1))
        gaps = np.maximum(low[:, None] - high, low - high[:, None]).max(axis=2)
        assert gaps[np.triu_indices(4, 1)].min() > 3 - 1e-6
        assert all(((high <= box[:2]) | (low >= np.add(box[2:4], -1e-6))).any(axis=1).all() for box in boxes)
        assert not (position[netlist.area > 0] < (45, 20)).all(axis=1).any()
        write_plc(folder / "out.plc", design, position)
        again = load_design(folder, folder / "out.plc")
        assert again.keepouts.halo == 3 and again.keepouts.blockages.tolist() == list(map(list, boxes))
        assert score_files(folder, folder / "out.plc")["legal"]


def test_the_environment_masks_blocked_cells(tmp_path):
    env = PlacementEnv(Placer(load_design(write(tmp_path, sample(hard=2), "# Blockage : 0 0 40 63 1\n"))))
    allowed = env.action_masks().reshape(128, 128)[env.window]
    assert allowed[:, 5:].any() and not allowed[:, :4].any()


def test_macros_that_keepouts_leave_no_room_for_get_that_remedy(tmp_path):
    with pytest.raises(InputError, match="lower the halo, or remove blockages"):
        Placer(load_design(write(tmp_path, sample(), "# Blockage : 0 0 40 63 1\n"), halo=30))


def test_the_published_legalized_placement_is_legal(real_data):
    assert score_files(real_data / "chips/ariane133", real_data / "chips/ariane133/legalized.plc")["legal"]
