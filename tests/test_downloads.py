"""Downloads from a server that the tests start."""

import hashlib
import io

import pytest
import torch
from torchvision import models

from pstl_lightning.downloads import ATTEMPTS, download
from pstl_lightning.errors import InputError
from pstl_lightning.networks.backbones.images import find_backbone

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


def test_torchvisions_weights_come_through_passing_faults(mirror, monkeypatch, tmp_path):
    weights = models.squeezenet1_1().state_dict()
    torch.save(weights, content := io.BytesIO())
    name = f"/squeezenet-{hashlib.sha256(content.getvalue()).hexdigest()[:8]}.pth"
    mirror.files[name] = content.getvalue()
    mirror.faults = [503, "cut", "dropped"]
    monkeypatch.setattr(models.SqueezeNet1_1_Weights.DEFAULT.value, "url", mirror.url + name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    torch.testing.assert_close(find_backbone("torchvision/squeezenet1_1").published_weights(), weights)
