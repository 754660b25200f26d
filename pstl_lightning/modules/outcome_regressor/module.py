"""The LightningModule of the health domain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from pstl_lightning.contracts import Exportable
from pstl_lightning.datamodules.health.encoders import Components
from pstl_lightning.errors import InputError, require_at_least, require_between
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.modules.outcome_regressor.baselines import BASELINES, predict_baseline
from pstl_lightning.modules.outcome_regressor.cpg_ranking import cpg_effects, write_ranking
from pstl_lightning.modules.outcome_regressor.export import from_betas
from pstl_lightning.modules.outcome_regressor.network import OutcomeNetworkModule, Shape, health_data
from pstl_lightning.networks.outcome_networks import OutcomeMLP
from pstl_lightning.readout import Numbers
from pstl_lightning.tasks.regression.task import Regression
from pstl_lightning.tasks.task import Answers

DEFAULTS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden_size": 256, "layers": 1, "dropout": 0.0, "weight_decay": None, "rate_decay": 0.97},
    "lstm": {"hidden_size": 512, "layers": 4, "dropout": 0.2, "weight_decay": 0.0, "rate_decay": 1.0},
}
LEARNING_RATES = {"mlp": (1e-3, 4e-3, 1.6e-2), "lstm": (1e-3,)}
MAX_EPOCHS = 150
PATIENCE = 25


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

    metric = Regression.metric
    mode = Regression.mode
    monitor = "val_mae"
    monitor_mode = "min"
    baselines = BASELINES
    default_method = "finetune"
    unsuited_methods = ("linear_probe", "lp_ft")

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
        require_at_least(1, hidden_size=hidden_size, layers=layers)
        require_at_least(0, weight_decay=weight_decay)
        require_between(0, 0.95, dropout=dropout)
        require_between(0.5, 1, rate_decay=rate_decay)

        def chosen(name: str, value: float | None) -> Any:
            return DEFAULTS[network][name] if value is None else value

        shape = Shape(network, chosen("hidden_size", hidden_size), chosen("layers", layers))
        super().__init__(shape, chosen("dropout", dropout), taps)
        self.save_hyperparameters()
        self.rate_decay = chosen("rate_decay", rate_decay)
        self.weight_decay = chosen("weight_decay", weight_decay)
        rates = check_rates(learning_rates, learning_rate, LEARNING_RATES[network])
        self.learning_rates, self.learning_rate = rates
        self._scored: list[Tensor] = []
        """Each batch's predicted and true outcomes, (2, subjects, outcomes)."""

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
        return self.task.loss(self(inputs), outcomes)

    def search_targets(self, batch: Sequence[Tensor]) -> Numbers:
        """Return the outcomes as the head gives them: around each median, at unit spread."""
        numbers = self.task.readout_targets(batch[1])
        return replace(
            numbers,
            values=(numbers.values - self.median) / self.spread,
            weights=numbers.weights * self.spread,
        )

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self.search_fitness(batch).mean()
        self.log("train_mae", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[1]))
        return loss

    def on_validation_start(self) -> None:
        self._scored = []

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._scored.append(torch.stack([self(batch[0]), batch[1]]).cpu())

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    on_test_start = on_validation_start
    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[Any]]:
        """Return a column per outcome in its own units, between the batch's ids and warnings."""
        inputs, *rest = [batch] if isinstance(batch, Tensor) else batch
        texts = [list(part) for part in rest if isinstance(part[0], str)]
        ids = {"sample_id": texts[0]} if texts else {}
        warnings = {"warning": texts[1]} if len(texts) > 1 else {}
        unknown = inputs.isnan().any(1, keepdim=True)
        predicted = self(inputs.nan_to_num()).masked_fill(unknown, torch.nan)
        return ids | self.task.columns(predicted) | warnings

    def run_baseline(self, name: str, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Fit one of ``baselines`` on the training subjects, and score it as a network is scored."""
        data = health_data(datamodule).without_validation
        data.write_lists(folder)
        scales = data.preparation.scales
        inputs, outcomes = data.arrays("held_out")
        predicted = predict_baseline(name, *data.arrays("training"), inputs, scales)
        held_out = Answers(torch.from_numpy(predicted), torch.from_numpy(outcomes), scales.names)
        first = slice(len(data.places("test")))
        test = Answers(held_out.outputs[first], held_out.targets[first], scales.names)
        task = Regression(scales, self.batch_kind)
        return {
            "test": float(task.scores(test, testing=True)[task.metric]),
            "test_full": float(task.scores(held_out, testing=True)[task.metric]),
            **task.write_errors(held_out, folder),
        }

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Write each outcome's error on all held-out subjects and, for methylation, the CpGs behind it."""
        data = health_data(datamodule).seen_by(self)
        preparation = self.preparation
        inputs, outcomes = data.arrays("held_out")
        data.write_lists(folder)
        was_training = self.training
        self.eval()
        with torch.no_grad():
            predicted = self(torch.from_numpy(inputs).to(self.median)).cpu()
        if isinstance(preparation.encoder, Components):
            subjects = torch.from_numpy(data.arrays("training")[0]).to(self.median)
            effects = cpg_effects(self, subjects, preparation.encoder, preparation.scales.input_gain)
            write_ranking(effects, preparation.encoder.names, preparation.scales, folder)
        self.train(was_training)
        return self.task.report(Answers(predicted, torch.from_numpy(outcomes), self.outcomes), folder)

    def _log_scores(self, prefix: str) -> None:
        predicted, outcomes = torch.cat(self._scored, dim=1)
        scores = self.task.scores(Answers(predicted, outcomes, self.outcomes), testing=prefix == "test")
        for name, value in scores.items():
            shown = name == self.task.metric
            # Every rank has scored every subject, and max keeps their common value exact.
            self.log(f"{prefix}_{name}", float(value), prog_bar=shown, sync_dist=True, reduce_fx="max")
