"""Downloads from a server that the tests start."""

import pytest

from pstl_lightning.downloads import ATTEMPTS, download
from pstl_lightning.errors import InputError

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def get(mirror, tmp_path):
    mirror.files["/file"] = CONTENT
    path = tmp_path / "cache" / "file"
    return lambda: download(
        f"{mirror.url}/file", path, "Save it by hand.", lambda it: it.read_bytes() == CONTENT
    )


@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "unmeasured", "dropped"])
def test_a_passing_fault_is_met_with_ever_longer_waits(mirror, get, fault):
    mirror.faults = [fault] * 3

    assert get().read_bytes() == CONTENT
    assert mirror.waits == [0.5, 1, 2]


@pytest.mark.parametrize(("fault", "cause"), [(503, "503"), ("cut", "cut off")])
def test_a_lasting_fault_is_named_and_leaves_nothing(mirror, get, tmp_path, fault, cause):
    mirror.faults = [fault] * 20

    with pytest.raises(InputError, match=f"/file: .*{cause}.*try again later.*Save it by hand"):
        get()
    assert len(mirror.asked) == ATTEMPTS and not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_not_tried_again(mirror, get, status):
    mirror.faults = [status]

    with pytest.raises(InputError, match=str(status)):
        get()
    assert len(mirror.asked) == 1
