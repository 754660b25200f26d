"""The archives that ``make_runs.py`` wrote. It says what they hold."""

import json
import tarfile
from pathlib import Path

import torch


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def read_json(path):
    return json.loads(Path(path).read_text())


def read_checkpoint(path):
    return torch.load(path, weights_only=True)


def weights_in(path):
    return read_checkpoint(path)["state_dict"]


def taps_moved(weights):
    return any(tensor.any() for name, tensor in weights.items() if name.endswith("tap_weight"))


def mark_first_epoch(last):
    """Put a value into a checkpoint's curve, which a stage that started over would not have."""
    checkpoint = read_checkpoint(last)
    [point] = checkpoint["callbacks"]["Journal"]["points"]
    point["mark"] = 7.0
    torch.save(checkpoint, last)
    return point


def curve_of(stage):
    [curve] = read_json(Path(stage, "stage.json"))["curves"].values()
    return curve


def numbers_in(point):
    return {name: value for name, value in point.items() if isinstance(value, float)}
