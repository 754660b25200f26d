"""A run whose user spelt its model by the module that then held it."""

from pathlib import Path

import pytest

from pstl_lightning.cli import main
from tests.released.archives import read_json, unpack
from tests.released.small_backbones import small_backbones


@pytest.mark.parametrize(
    ("archive", "module"), [("0.1.0/images", "image_classifier"), ("0.2.0/images", "image_classifier.module")]
)
def test_it_resumes_from_its_stored_config(archive, module, tmp_path, monkeypatch, on_cpu):
    unpack(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    config = Path("finished/config.yaml")
    path = f"pstl_lightning.modules.{module}.ImageClassifier"
    config.write_text(config.read_text().replace("pstl_lightning.ImageClassifier", path))
    assert path in config.read_text()
    [before] = read_json("finished/results.json")["runs"]

    with small_backbones():
        main(["fit", "--config", str(config), "--output", "finished", "--resume", "true"])

    [after] = read_json("finished/results.json")["runs"]
    assert after["test_full"] == before["test_full"]
