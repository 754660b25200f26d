import json

import pytest
import torch
import yaml

from pstl_lightning import cli
from tests.transfer import plain

PLAIN = plain.__name__


class Project:
    """A user's folder, with a small config of their own classes."""

    def __init__(self, folder, model="Net"):
        self.folder, self.config = folder, folder / "task.yaml"
        self.write(model)

    def write(self, model="Net", **changes):
        settings = {
            "model": {"class_path": f"{PLAIN}.{model}"},
            "source": {"class_path": f"{PLAIN}.Blobs"},
            "data": {"class_path": f"{PLAIN}.Blobs", "init_args": {"shift": 1.5}},
            "trainer": {
                "max_epochs": 5,
                "callbacks": [{"class_path": f"{PLAIN}.{n}"} for n in ("Interrupt", "Fits")],
            },
            "stages": {"search": {"max_epochs": 5}},
            "method": "pstl",
            "rate_factors": [1],
        } | changes
        self.config.write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))

    def call(self, command, *args):
        cli.main([command, "--config", str(self.config), *map(str, args)])

    def run(self, command, output, *args):
        self.call(command, "--output", self.folder / output, *args)
        return self.results(output)["runs"]

    def results(self, output):
        return json.loads((self.folder / output / "results.json").read_text())

    def record(self, stage):
        return json.loads((self.folder / stage / "stage.json").read_text())

    def weights(self, folder):
        tensors = torch.load(self.folder / folder / "model.ckpt", weights_only=True)["state_dict"]
        return {name: tensor.tolist() for name, tensor in tensors.items()}

    def files(self, output):
        return {path: path.read_bytes() for path in (self.folder / output).rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def fits():
    """The folder and first epoch of each fit that this test ran."""
    plain.Fits.seen.clear()
    return plain.Fits.seen


@pytest.fixture(scope="session")
def compared(tmp_path_factory):
    """A finished ``compare`` of every method over two seeds, in ``all``. Tests only read it."""
    project = Project(tmp_path_factory.mktemp("compared"))
    project.write(model="Hooked")
    plain.Fits.seen.clear()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")
        project.run("compare", "all", "--seeds", 2, "--model.picture", "true")
    project.fits = list(plain.Fits.seen)
    return project


@pytest.fixture
def refused(capsys):
    """Call a function that must exit as bad input does, and return its message."""

    def call(function, *args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            function(*args)
        message = capsys.readouterr().err
        assert stop.value.code == 2
        assert "Traceback" not in message and "Subtypes" not in message and len(message) < 1000
        return message

    return call
