"""Published designs, from a server that the tests start."""

import copy
import subprocess

import pytest

from pstl_lightning.datamodules.netlist import NetlistDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.placement.io.published import published
from tests.chip_samples import sample


@pytest.fixture
def urls(mirror, monkeypatch, tmp_path):
    """Publish a sample as ibm01, and return the paths of its netlist and its .plc on the server."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(published(), "ibm01", rows := copy.deepcopy(published()["ibm01"]))
    for row, text in zip(rows.values(), (sample().graphdef(), sample().plc()), strict=True):
        row["blob"] = subprocess.check_output(
            ["git", "hash-object", "--stdin"], input=text, text=True
        ).strip()
        mirror.files[f"/TILOS-AI-Institute/MacroPlacement/{row['commit']}/{row['path']}"] = text.encode()
    return list(mirror.files)


def ready(designs):
    data = NetlistDataModule(designs)
    data.prepare_data()
    data.setup("fit")
    return data


def test_a_published_design_is_fetched_once(mirror, urls):
    for name in ("ibm01", "chips/ibm01"):
        data = ready(name)
        assert [design.name for design in data.loaded] == ["ibm01"] and not data.rebuilt
    assert mirror.asked == urls


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "cut off"), ("wrong", "not the expected file"), ("absent", "404")]
)
def test_a_bad_download_is_refused_and_not_kept(mirror, urls, fault, cause):
    whole = dict(mirror.files)
    if fault == "cut":
        mirror.cut.add(urls[0])
    elif fault == "wrong":
        mirror.files[urls[0]] = sample(1).graphdef().encode()
    else:
        del mirror.files[urls[0]]
    with pytest.raises(InputError, match=rf"netlist\.pb\.txt: .*{cause}.* chips/ibm01"):
        ready("ibm01")
    mirror.files, mirror.cut = whole, set()
    assert ready("ibm01").loaded[0].netlist.hard.sum() == 6


def test_local_files_win_and_are_called_rebuilt(mirror, urls, tmp_path):
    sample(1, hard=3).write(tmp_path / "chips/ibm01")
    data = ready("chips/ibm01")
    assert data.loaded[0].netlist.hard.sum() == 3 and data.rebuilt == ["ibm01"] and not mirror.asked


def test_only_the_rebuilt_designs_are_called_so(real_data):
    assert ready([str(real_data / "chips" / name) for name in ("ariane133", "ibm01")]).rebuilt == ["ibm01"]
