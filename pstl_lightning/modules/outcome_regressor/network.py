"""The part of ``OutcomeRegressor`` that builds its network for the data, and saves and restores it."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from pstl_lightning.contracts import TransferModule
from pstl_lightning.datamodules.health.datamodule import HealthDataModule
from pstl_lightning.datamodules.health.matching import bridge
from pstl_lightning.datamodules.health.preparation import PRIVATE, Preparation, pseudonyms
from pstl_lightning.datamodules.tables.names import match
from pstl_lightning.errors import InputError
from pstl_lightning.networks.outcome_networks import OutcomeLSTM, OutcomeMLP
from pstl_lightning.networks.taps import add_taps, without_idle_taps
from pstl_lightning.seeding import seeded
from pstl_lightning.tasks.regression.task import Regression

log = logging.getLogger(__name__)

_SAVED = "outcome_regressor"


@dataclass(frozen=True)
class Shape:
    """The network's kind and size."""

    network: str
    hidden_size: int
    layers: int


class OutcomeNetworkModule(TransferModule):
    """A network together with the preparation of its inputs, without which its weights mean nothing."""

    batch_kind: str = "subjects"
    network: OutcomeMLP | OutcomeLSTM
    task: Regression
    median: Tensor
    spread: Tensor

    def __init__(self, shape: Shape, dropout: float, taps: bool) -> None:
        super().__init__()
        self.shape = shape
        self.dropout = dropout
        self._taps = taps
        self.built_for: Preparation | None = None
        self.trained_on: list[str] = []
        """The pseudonyms of the subjects whose outcomes have shaped these weights, in any stage."""

    @property
    def preparation(self) -> Preparation:
        if self.built_for is None:
            raise InputError("The network is built from data. Pass a datamodule, or call adapt_to(data).")
        return self.built_for

    @property
    def outcomes(self) -> list[str]:
        """The names of the outputs."""
        return self.preparation.scales.names

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outcomes in their own units. The network works around each median, at unit spread."""
        outputs: Tensor = self.network(inputs)
        return self.median + self.spread * outputs.to(self.spread.dtype)

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Build the network for this data, keeping whatever of a trained one still applies."""
        data = health_data(datamodule)
        old = self.built_for
        if old is not None and _prepared_with_validation(old, data):
            data.load_state_dict(old.state)
        new = data.preparation
        if old is not None and (old.identity, old.split) != (new.identity, new.split):
            self._refuse_leak(old, data)
        if old is None or old.identity != new.identity:
            trained = self.network.state_dict() if old is not None else {}
            self._build(new)
            if old is not None:
                self._inherit(trained, old, data)
        self.built_for = new
        self.trained_on = list(dict.fromkeys(self.trained_on + pseudonyms(data.split.training)))

    def attach_to(self, datamodule: LightningDataModule) -> None:
        """Leave a trained network as it is if it reads this kind of data."""
        features = health_data(datamodule).cohort.features
        if self.built_for is None or features.methylation != (self.built_for.kind == "methylation"):
            self.adapt_to(datamodule)

    def _refuse_leak(self, old: Preparation, data: HealthDataModule) -> None:
        known = data.split_of(old)
        cohort = data.cohort
        barred = data.groups_of(known, self.trained_on)
        if leaked := [at for at in cohort.places(data.split.held_out) if cohort.groups[at] in barred]:
            raise InputError(
                f"These weights were trained on {len(leaked)} of the held-out subjects or their groups, so a "
                f"score would flatter them. Set split_seed: {old.origin.seed} and the sizes that trained "
                "them, or train the source here (in Python, after target.pair_with(source))."
            )
        self.trained_on = self.trained_on + pseudonyms(known.training)

    def _build(self, preparation: Preparation) -> None:
        scales = preparation.scales
        size = self.shape.hidden_size, self.shape.layers, self.dropout
        with seeded("outcome network"):
            if self.shape.network == "lstm":
                self.network = OutcomeLSTM(len(scales.names), *size)
            else:
                self.network = OutcomeMLP(len(scales.input_mean), len(scales.names), *size)
                self.network = add_taps(self.network) if self._taps else self.network
            self.network.to(self.device).train(self.training)
            self.task = Regression(scales, self.batch_kind).to(self.device).train(self.training)
            # The task has its own span, but checkpoints hold all three.
            for name in ("median", "spread", "span"):
                self.register_buffer(name, torch.tensor(getattr(scales, name)).to(self.device, torch.float32))
        self.built_for = preparation

    def _inherit(self, trained: dict[str, Tensor], old: Preparation, data: HealthDataModule) -> None:
        """Keep the outputs by name, and let an MLP's first layer read the new inputs as it read the old."""
        fresh = self.network.state_dict()
        weights = fresh | {
            name: value for name, value in trained.items() if not name.startswith(("head.", "tap_"))
        }
        for row, known in enumerate(match(self.outcomes, old.scales.names)):
            for name in ("head.weight", "head.bias") if known is not None else ():
                weights[name][row] = trained[name][known]
        if isinstance(self.network, OutcomeMLP):
            subjects = [data.cohort.subjects[place] for place in data.places("fit")]
            cohorts = [data.cohort, *([data.source.cohort] if data.source else [])]
            if found := bridge(old, subjects, data.arrays("fit")[0], cohorts):
                first = trained["first.weight"]
                matrix, offset = (torch.from_numpy(part).to(first) for part in found)
                weights |= {
                    "first.weight": first @ matrix.T,
                    "first.bias": trained["first.bias"] + first @ offset,
                }
            else:
                log.warning(
                    "The source's data is not at hand for these subjects, so the first layer starts anew."
                )
                weights["first.weight"] = fresh["first.weight"]
        self.network.load_state_dict(weights)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit" and isinstance(data, HealthDataModule):
            self.adapt_to(data)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = without_idle_taps(checkpoint["state_dict"])
        state = self.preparation.state
        private = state.get(PRIVATE, {}) | {"trained_on": self.trained_on}
        checkpoint[_SAVED] = state | {"shape": asdict(self.shape), PRIVATE: private}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _SAVED not in checkpoint:
            raise InputError("These weights are not an OutcomeRegressor's. Give a checkpoint of one.")
        saved = dict(checkpoint[_SAVED])
        self.shape = Shape(**saved["shape"])
        # Release 0.1.0 kept the ids in the clear.
        self.trained_on = saved.get(PRIVATE, {}).get("trained_on") or pseudonyms(saved.get("trained_on", []))
        self._build(Preparation.from_state(saved))

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the weights and the preparation, as tensors and JSON. They name no subject."""
        saved: dict[str, Any] = self.preparation.public_state | {"shape": asdict(self.shape)}
        tensors = {f"{_SAVED}.{key}": saved.pop(key) for key in list(saved) if torch.is_tensor(saved[key])}
        return without_idle_taps(self.state_dict()) | tensors, {_SAVED: json.dumps(saved)}

    def import_weights(self, state_dict: dict[str, Tensor], metadata: dict[str, str]) -> None:
        """Take what ``export_weights`` gave."""
        prefix = f"{_SAVED}."
        tensors = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        self.on_load_checkpoint(
            {_SAVED: json.loads(metadata[_SAVED]) | tensors} if _SAVED in metadata else {}
        )
        self.load_state_dict({key: value for key, value in state_dict.items() if not key.startswith(prefix)})

    def anonymise(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return the checkpoint without its subjects' pseudonyms, in the module's state and the data's."""
        states = {
            key: Preparation.from_state(state).public_state
            for key, state in checkpoint.items()
            if isinstance(state, dict) and "encoder.names" in state
        }
        states[_SAVED]["shape"] = checkpoint[_SAVED]["shape"]
        return checkpoint | states


def _prepared_with_validation(old: Preparation, data: HealthDataModule) -> bool:
    """Tell whether release 0.1.0 made ``old`` from this very data. Its runs go on as they began."""
    new = data.preparation
    alike = (old.split, old.kind) == (new.split, new.kind) and old.identity != new.identity
    return alike and old.identity == data.without_validation.preparation.identity


def health_data(datamodule: LightningDataModule) -> HealthDataModule:
    """Return ``datamodule``, which must be the health domain's."""
    if not isinstance(datamodule, HealthDataModule):
        raise InputError(f"OutcomeRegressor needs a HealthDataModule, not {type(datamodule).__name__}.")
    return datamodule
