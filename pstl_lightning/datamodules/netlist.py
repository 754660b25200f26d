"""Chip designs, served as batches of episode seeds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.datamodules.samplers import EvaluationSampler
from pstl_lightning.errors import InputError
from pstl_lightning.files import data_root, find_data
from pstl_lightning.placement import load_design
from pstl_lightning.placement.design import Design
from pstl_lightning.placement.placer import Placer
from pstl_lightning.seeding import derive_seed, run_seed


class NetlistDataModule(TransferDataModule):
    """One chip design or several. An epoch is one batch of episodes on each.

    Args:
        designs: A Circuit Training ``netlist.pb.txt``, a Bookshelf ``.aux`` file or a folder with one,
            or a list of such paths. They are also looked for under ``PSTL_DATA`` and its ``chips`` folder.
        plc: The ``.plc`` file with a single design's canvas and fixed nodes. The default is the
            ``initial.plc`` beside the netlist.
        canvas: Settings that replace the files' own: width, height, columns, rows, smoothing,
            horizontal_routes, vertical_routes, horizontal_macro_routes and vertical_macro_routes.
        batch_size: The episodes that PPO plays before each update.
        search_episodes: The episodes whose mean cost is a candidate's fitness.
        val_episodes: The episodes of each validation, with seeds that training never uses.
        test_episodes: The episodes of a test.
    """

    batch_kind = "chip designs"

    def __init__(
        self,
        designs: str | list[str],
        plc: str | None = None,
        canvas: dict[str, float] | None = None,
        batch_size: int = 16,
        search_episodes: int = 1,
        val_episodes: int = 2,
        test_episodes: int = 8,
    ) -> None:
        super().__init__()
        self.paths = [designs] if isinstance(designs, str | Path) else list(designs)
        self.plc, self.canvas = plc, canvas
        self.batch_size, self.search_episodes = batch_size, search_episodes
        self.val_episodes, self.test_episodes = val_episodes, test_episodes
        for name in ("batch_size", "search_episodes", "val_episodes", "test_episodes"):
            # One episode has no other to be better than.
            least = 2 if name == "batch_size" else 1
            if getattr(self, name) < least:
                raise InputError(f"{name} is {getattr(self, name)}. Give at least {least}.")
        if not self.paths:
            raise InputError("designs is empty. Give the path of a netlist, such as chips/ibm01.")
        if plc and len(self.paths) > 1:
            raise InputError("plc serves one design. For several, save each one's beside it as initial.plc.")
        self.loaded: list[Design] = []

    def setup(self, stage: str) -> None:
        """Read the designs, and make sure that their macros fit."""
        if self.loaded:
            return
        plc = find_data(self.plc, "plc") if self.plc else None
        designs: dict[str, Design] = {}
        for path in self.paths:
            design = load_design(_find(path), plc, self.canvas)
            Placer(design)
            if any(design.fingerprint == other.fingerprint for other in designs.values()):
                raise InputError(f"designs: {path} is the same design as an earlier one. List it once.")
            # Output files are named after the design.
            name = design.name
            while name.lower() in designs:
                name += f"_{len(designs) + 1}"
            designs[name.lower()] = replace(design, name=name)
        self.loaded, self._seed = list(designs.values()), run_seed()

    def fingerprint(self) -> str:
        return " ".join(design.fingerprint for design in self.loaded)

    def train_dataloader(self) -> DataLoader[Any]:
        batches = _TrainingBatches(len(self.loaded), self._seed, self.batch_size, self.search_episodes)
        return DataLoader(batches, batch_size=None, sampler=_EpochSampler(batches))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out("validation", self.val_episodes)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out("test", self.test_episodes)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def _held_out(self, purpose: str, episodes: int) -> DataLoader[Any]:
        trials = torch.tensor([derive_seed(self._seed, purpose, index) for index in range(episodes)])
        batches: Any = [
            {"design": torch.tensor(index), "trials": trials} for index in range(len(self.loaded))
        ]
        return DataLoader(batches, batch_size=None, sampler=EvaluationSampler(len(batches)))


class _TrainingBatches(Dataset[dict[str, Tensor]]):
    """Per design: the seeds of the search's ``trials``, and PPO's ``seeds`` in pairs 2k, 2k + 1."""

    def __init__(self, designs: int, seed: int, batch_size: int, trials: int) -> None:
        self._designs, self._seed, self._batch_size, self._trials = designs, seed, batch_size, trials
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._designs

    def __getitem__(self, design: int) -> dict[str, Tensor]:
        first = 2 * derive_seed(self._seed, "episodes", self._epoch, design)
        return {
            "design": torch.tensor(design),
            "trials": first + self._batch_size + torch.arange(self._trials),
            "seeds": first + torch.arange(self._batch_size),
        }


class _EpochSampler(EvaluationSampler):
    """Gives every rank every batch, and passes Lightning's epoch on to the data set."""

    def __init__(self, batches: _TrainingBatches) -> None:
        super().__init__(len(batches))
        self._batches = batches

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)


def _find(path: str) -> Path:
    among_chips = data_root() / "chips" / path
    return among_chips if among_chips.exists() and not Path(path).exists() else find_data(path, "designs")
