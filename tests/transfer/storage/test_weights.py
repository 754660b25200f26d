import csv
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.transfer import plain


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.fixture
def trained(compared):
    """A run's entry in ``results.json``, and its checkpoint."""
    run = next(r for r in compared.results("all")["runs"] if (r["method"], r["seed"]) == ("finetune", 1))
    return run, compared.folder / "all" / run["checkpoint"]


def test_test_and_validate_repeat_the_run_on_the_checkpoints_own_split(project, trained, capsys):
    run, checkpoint = trained
    project.call("test", "--ckpt_path", checkpoint)
    assert json.loads(capsys.readouterr().out)["test_full"] == run["test_full"]

    project.call("validate", "--ckpt_path", checkpoint)
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(run["validation"])


def test_predict_writes_columns_as_text_and_overwrites_nothing(project, trained, refused):
    project.call("predict", "--ckpt_path", trained[1], "--output", "plain")
    project.write(model="Hooked")
    args = ("predict", "--ckpt_path", trained[1], "--output", "named.csv")
    project.call(*args)

    named, bare = (
        list(csv.DictReader(Path(p).read_text().splitlines())) for p in ("named.csv", "plain/predictions.csv")
    )
    assert len(named) == 40 and {line["file"] for line in named} == {"'=1+1"}
    assert [line["class"] for line in named] == [line["prediction"] for line in bare]
    assert "already exists" in refused(project.call, *args)


@pytest.mark.parametrize("name", ["ours.ckpt", "bare.pt", "exported.safetensors"])
def test_source_weights_replace_the_source_stage(project, trained, fits, name):
    Path("ours.ckpt").write_bytes(trained[1].read_bytes())
    tensors = torch.load("ours.ckpt", weights_only=True)["state_dict"]
    torch.save(tensors, "bare.pt")
    project.call("export", "--ckpt_path", "ours.ckpt", "--output", "exported.safetensors")

    project.run("fit", "out", "--method", "zero_shot", "--source_weights", name)

    exported = safetensors.torch.load_file("out/model.safetensors")
    assert not fits
    torch.testing.assert_close(exported, dict(tensors), rtol=0, atol=0)


def test_a_resume_notices_other_source_weights_under_the_same_name(project, refused):
    args = ("fit", "out", "--method", "zero_shot", "--source_weights", "net.pt", "--resume", "true")
    torch.save(plain.Net().state_dict(), "net.pt")
    project.run(*args)
    torch.save(plain.Net(width=8).double().state_dict(), "net.pt")

    assert "content of source_weights" in refused(project.run, *args)


def flip_a_weight(path, content):
    torch.save(content, path)
    data = bytearray(path.read_bytes())
    data[data.index(content["state_dict"]["layers.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "write", "named"),
    [
        ("a.ckpt", lambda path, content: torch.save({**content, "extra": Trap()}, path), "could run code"),
        (
            "a.ckpt",
            lambda path, content: torch.save({**content, "pstl_lightning": {"format": 99}}, path),
            "Upgrade",
        ),
        ("a.ckpt", lambda path, content: torch.save(plain.Net(width=5).state_dict(), path), "do not fit"),
        ("a.ckpt", lambda path, content: torch.save([1, 2], path), "no named weights"),
        ("a.ckpt", lambda path, content: path.write_bytes(b""), "cut off"),
        ("a.ckpt", flip_a_weight, "damaged"),
        ("a.safetensors", lambda path, content: path.write_text("hello"), "cut off"),
    ],
)
def test_unusable_weights_are_refused(project, trained, refused, name, write, named):
    write(Path(name), torch.load(trained[1], weights_only=True))

    for args in (("fit", "--source_weights", name), ("test", "--ckpt_path", name)):
        message = refused(project.call, *args)
        assert named in message and name in message
    assert not Path("sprung").exists() and not Path("runs").exists()


def test_a_checkpoint_cannot_choose_what_is_imported(project, trained, capsys, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    Path("bait.py").write_text("open('sprung', 'w').close()")
    content = torch.load(trained[1], weights_only=True)
    content["hyper_parameters"] = {"_class_path": "bait.Net", "_instantiator": "bait.build"}
    torch.save(content, "a.ckpt")

    project.call("test", "--ckpt_path", "a.ckpt")

    assert json.loads(capsys.readouterr().out)["test"] == trained[0]["test"]
    assert not Path("sprung").exists()
