"""The LightningModule of the health domain."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from pstl_lightning.contracts import Exportable
from pstl_lightning.datamodules.health.encoders import Components
from pstl_lightning.errors import InputError
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.modules.outcome_regressor.baselines import BASELINES, predict_baseline
from pstl_lightning.modules.outcome_regressor.cpg_ranking import cpg_effects, write_ranking
from pstl_lightning.modules.outcome_regressor.export import from_betas
from pstl_lightning.modules.outcome_regressor.metrics import outcome_mae, report_errors, scaled_mae
from pstl_lightning.modules.outcome_regressor.network import OutcomeNetworkModule, Shape, health_data
from pstl_lightning.networks.outcome_networks import OutcomeMLP

DEFAULTS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden_size": 256, "layers": 1, "dropout": 0.0, "weight_decay": None, "rate_decay": 0.97},
    "lstm": {"hidden_size": 512, "layers": 4, "dropout": 0.2, "weight_decay": 0.0, "rate_decay": 1.0},
}
LEARNING_RATES = {"mlp": (1e-3, 4e-3, 1.6e-2), "lstm": (1e-3,)}
MAX_EPOCHS, PATIENCE = 150, 25


class OutcomeRegressor(OutcomeNetworkModule):
    """Predict outcomes from a survey or from methylation, by mean absolute error. Sizes come from the data.

    Example::

        Trainer(max_epochs=50).fit(OutcomeRegressor(), HealthDataModule("betas.csv", "outcomes.csv"))

    Args:
        network: ``mlp``, or the thesis's ``lstm``.
        hidden_size: Units per layer. Default: 256, or 512 for the LSTM.
        layers: Hidden layers. Default: 1, or 4 for the LSTM.
        dropout: Dropout after each hidden layer. Default: 0, or 0.2 for the LSTM.
        learning_rates: Adam's rates to try on the target; the one that validates best is kept. Default:
            0.001, 0.004 and 0.016, or 0.001 for the LSTM.
        learning_rate: The rate for the source and in your own Trainer. Default: the middle one of
            ``learning_rates``. Given alone, it is also the only rate tried on the target.
        rate_decay: The factor on the learning rate after each epoch. Default: 0.97, or 1 for the LSTM.
        weight_decay: Decoupled weight decay. Default: from 0.5 to 3, the more the noisier the outcomes are,
            or 0 for the LSTM.
        taps: Let the search read the MLP's inputs and every hidden layer. False keeps the bare architecture.
    """

    metric, mode = "mae", "min"
    monitor, monitor_mode = "val_mae", "min"
    baselines = BASELINES
    default_method, unsuited_methods, batch_kind = "finetune", ("linear_probe", "lp_ft"), "subjects"

    def __init__(
        self,
        network: Literal["mlp", "lstm"] = "mlp",
        hidden_size: int | None = None,
        layers: int | None = None,
        dropout: float | None = None,
        learning_rates: list[float] | None = None,
        learning_rate: float | None = None,
        rate_decay: float | None = None,
        weight_decay: float | None = None,
        taps: bool = True,
    ) -> None:
        if network not in DEFAULTS:
            raise InputError(f"network: choose mlp or lstm, not {network!r}.")

        def chosen(name: str, value: float | None, low: float, high: float = math.inf) -> Any:
            if value is not None and not low <= value <= high:
                raise InputError(f"{name} must lie between {low} and {high}, not {value}.")
            return DEFAULTS[network][name] if value is None else value

        shape = Shape(network, chosen("hidden_size", hidden_size, 1), chosen("layers", layers, 1))
        super().__init__(shape, chosen("dropout", dropout, 0, 0.95), taps)
        self.save_hyperparameters()
        self.rate_decay = chosen("rate_decay", rate_decay, 0.5, 1)
        self.weight_decay = chosen("weight_decay", weight_decay, 0)
        rates = check_rates(learning_rates, learning_rate, LEARNING_RATES[network])
        self.learning_rates, self.learning_rate = rates
        self._scored: list[Tensor] = []

    def export_model(self) -> Exportable:
        return from_betas(self, self.preparation)

    def begin_stage(self, stage: str, method: str) -> None:
        if method == "pstl" and isinstance(self.network, OutcomeMLP):
            self.network.balance()

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        return {"max_epochs": MAX_EPOCHS, "patience": PATIENCE}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        decay = self.weight_decay
        if decay is None:
            decay = min(max(10 * self.preparation.scales.noise, 0.5), 3.0)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.learning_rate, weight_decay=decay, fused=fused)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.rate_decay)]

    def search_fitness(self, batch: Sequence[Tensor]) -> Tensor:
        """Return each subject's share of the scaled MAE, to which a missing outcome adds nothing."""
        inputs, outcomes = batch
        errors: Tensor = (self(inputs) - outcomes.nan_to_num()).abs() * ~outcomes.isnan()
        return (errors / self.span).sum(1) / self.preparation.scales.observed

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self.search_fitness(batch).mean()
        self.log("train_mae", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[1]))
        return loss

    def on_validation_start(self) -> None:
        self._scored = []

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._scored.append(torch.stack([self(batch[0]), batch[1]]).cpu())

    def on_validation_epoch_end(self) -> None:
        self._log_mae("val_mae")

    on_test_start, test_step = on_validation_start, validation_step

    def on_test_epoch_end(self) -> None:
        self._log_mae("test_mae", testing=True)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[Any]]:
        """Return a column per outcome in its own units, between the batch's ids and warnings."""
        inputs, *rest = [batch] if isinstance(batch, Tensor) else batch
        texts = [list(part) for part in rest if isinstance(part[0], str)]
        predicted = self(inputs.nan_to_num()).masked_fill(inputs.isnan().any(1, keepdim=True), torch.nan)
        columns = [
            [None if math.isnan(value) else float(f"{value:.7g}") for value in column]
            for column in predicted.T.tolist()
        ]
        names = ["sample_id"] * bool(texts) + self.outcomes + ["warning"] * len(texts[1:])
        return dict(zip(names, texts[:1] + columns + texts[1:], strict=True))

    def run_baseline(self, name: str, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Fit one of ``baselines`` on the training subjects, and score it as a network is scored."""
        data = health_data(datamodule).without_validation
        data.write_lists(folder)
        scales, (inputs, outcomes) = data.preparation.scales, data.arrays("held_out")
        predicted = predict_baseline(name, *data.arrays("training"), inputs, scales)
        test = slice(len(data.places("test")))
        return {
            "test": scaled_mae(predicted[test], outcomes[test], scales),
            "test_full": scaled_mae(predicted, outcomes, scales),
            **report_errors(predicted, outcomes, scales, folder, draw=False),
        }

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Write each outcome's error on all held-out subjects and, for methylation, the CpGs behind it."""
        data, preparation = health_data(datamodule).seen_by(self), self.preparation
        inputs, outcomes = data.arrays("held_out")
        data.write_lists(folder)
        was_training = self.training
        self.eval()
        with torch.no_grad():
            predicted = self(torch.from_numpy(inputs).to(self.median)).double().cpu().numpy()
        if isinstance(preparation.encoder, Components):
            subjects = torch.from_numpy(data.arrays("training")[0]).to(self.median)
            effects = cpg_effects(self, subjects, preparation.encoder, preparation.scales.input_gain)
            write_ranking(effects, preparation.encoder.names, preparation.scales, folder)
        self.train(was_training)
        return report_errors(predicted, outcomes, preparation.scales, folder)

    def _log_mae(self, name: str, testing: bool = False) -> None:
        predicted, outcomes = torch.cat(self._scored, dim=1).double().numpy()
        scored = predicted, outcomes, self.preparation.scales
        # Every rank has scored every subject, and max keeps their common value exact.
        self.log(name, scaled_mae(*scored, testing), prog_bar=True, sync_dist=True, reduce_fx="max")
        for outcome, error in outcome_mae(*scored).items() if testing else ():
            self.log(f"{name}/{outcome}", error, sync_dist=True, reduce_fx="max")
