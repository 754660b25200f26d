"""Chip designs, served as batches of episode seeds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pstl_lightning.contracts import TransferDataModule
from pstl_lightning.datamodules.samplers import EvaluationSampler
from pstl_lightning.errors import InputError, require_at_least
from pstl_lightning.files import data_root, find_data
from pstl_lightning.placement import load_design
from pstl_lightning.placement.design import Design, Keepouts
from pstl_lightning.placement.generated import generate_design
from pstl_lightning.placement.io.published import fetch_design, is_rebuilt, published
from pstl_lightning.placement.placer import Placer
from pstl_lightning.seeding import derive_seed, run_seed


class NetlistDataModule(TransferDataModule):
    """One chip design or several. An epoch is one batch of episodes on each.

    Example::

        NetlistDataModule("ibm01", halo=0.5)

    Args:
        designs: A Circuit Training ``netlist.pb.txt``, a Bookshelf ``.aux`` file or a folder with one,
            or a list of such paths. They are also looked for under ``PSTL_DATA`` and its ``chips`` folder.
            A published design that is in none of these places, such as ``ibm01``, is downloaded.
        plc: The ``.plc`` file with a single design's canvas and fixed nodes. The default is the
            ``initial.plc`` beside the netlist.
        canvas: Settings that replace the files' own: width, height, columns, rows, smoothing,
            horizontal_routes, vertical_routes, horizontal_macro_routes and vertical_macro_routes.
        batch_size: The episodes that PPO plays before each update.
        search_episodes: The episodes whose mean cost is a candidate's fitness.
        val_episodes: The episodes of each validation, with seeds that training never uses.
        test_episodes: The episodes of a test.
        halo: The least gap between two hard macros, in microns. Default: the .plc file's, or none.
        unfix_macros: Place the hard macros that the files fix, too.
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
        halo: float | None = None,
        unfix_macros: bool = False,
    ) -> None:
        super().__init__()
        self.paths = [designs] if isinstance(designs, str | Path) else list(designs)
        self.plc = plc
        self.canvas = canvas
        self.halo = halo
        self.unfix_macros = unfix_macros
        self.batch_size = batch_size
        self.search_episodes = search_episodes
        self.val_episodes = val_episodes
        self.test_episodes = test_episodes
        require_at_least(2, batch_size=batch_size)  # One episode has no other to be better than.
        require_at_least(
            1, search_episodes=search_episodes, val_episodes=val_episodes, test_episodes=test_episodes
        )
        if not self.paths:
            raise InputError("designs is empty. Give the path of a netlist, such as chips/ibm01.")
        if plc and len(self.paths) > 1:
            raise InputError("plc serves one design. For several, save each one's beside it as initial.plc.")
        self.loaded: list[Design] = []
        self.rebuilt: list[str] = []
        """The designs that have a published one's name but not its files."""

    def prepare_data(self) -> None:
        for path in self.paths:
            _find(path)

    def setup(self, stage: str) -> None:
        """Read the designs, and make sure that their macros fit."""
        if self.loaded:
            return
        designs: dict[str, Design] = {}
        for path in self.paths:
            design = self._read(path)
            Placer(design)
            if any(design.fingerprint == other.fingerprint for other in designs.values()):
                raise InputError(f"designs: {path} is the same design as an earlier one. List it once.")
            # Output files are named after the design.
            name = design.name
            while name.lower() in designs:
                name += f"_{len(designs) + 1}"
            designs[name.lower()] = replace(design, name=name)
        self.loaded = list(designs.values())
        self._seed = run_seed()

    def _read(self, path: str) -> Design:
        found = _find(path)
        plc = find_data(self.plc, "plc") if self.plc else None
        design = load_design(found, plc, self.canvas, self.halo, self.unfix_macros)
        if is_rebuilt(design.name, found if found.is_dir() else found.parent):
            self.rebuilt.append(design.name)
        return design

    def fingerprint(self) -> str:
        return " ".join(design.fingerprint for design in self.loaded)

    def train_dataloader(self) -> DataLoader[Any]:
        batches = _TrainingBatches(len(self.loaded), self._seed, self.batch_size, self.search_episodes)
        return DataLoader(batches, batch_size=None, sampler=_EpochSampler(batches))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("validation", self.val_episodes)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test", self.test_episodes)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def _evaluation_loader(self, purpose: str, episodes: int) -> DataLoader[Any]:
        trials = torch.tensor([derive_seed(self._seed, purpose, index) for index in range(episodes)])
        batches: Any = [
            {"design": torch.tensor(index), "trials": trials} for index in range(len(self.loaded))
        ]
        return DataLoader(batches, batch_size=None, sampler=EvaluationSampler(len(batches)))


class GeneratedNetlistDataModule(NetlistDataModule):
    """A made-up design, which needs no files.

    Example::

        GeneratedNetlistDataModule(hard=50, soft=400)

    Args:
        hard: The number of hard macros.
        soft: The number of soft macros.
        design_seed: Decides their sizes and nets.
    """

    def __init__(self, hard: int = 24, soft: int = 160, design_seed: int = 0, **kwargs: Any) -> None:
        super().__init__(designs="generated", plc=None, canvas=None, unfix_macros=False, **kwargs)
        require_at_least(1, hard=hard)
        require_at_least(0, soft=soft, design_seed=design_seed, halo=self.halo)
        self._sizes = hard, soft, design_seed

    def prepare_data(self) -> None:
        """There is nothing to fetch."""

    def _read(self, path: str) -> Design:
        return replace(generate_design(*self._sizes), keepouts=Keepouts(float(self.halo or 0)))


class _TrainingBatches(Dataset[dict[str, Tensor]]):
    """Per design: the seeds of the search's ``trials``, and PPO's ``seeds`` in pairs 2k, 2k + 1."""

    def __init__(self, designs: int, seed: int, batch_size: int, trials: int) -> None:
        self._designs = designs
        self._seed = seed
        self._batch_size = batch_size
        self._trials = trials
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
    places = (folder / Path(path).expanduser() for folder in (Path(), data_root(), data_root() / "chips"))
    if found := next(filter(Path.exists, places), None):
        return found
    if (name := Path(path).as_posix().removeprefix("chips/")) in published():
        return fetch_design(name)
    raise InputError(
        f"designs: {path} does not exist, here or under {data_root()}. Correct the path, or name a published "
        f"design: {', '.join(published())}."
    )
