"""The LightningModule that trains, scores and predicts with a network and a task."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.contracts import TransferModule, data_hooks
from pstl_lightning.datamodules.class_names import match_classes
from pstl_lightning.errors import InputError
from pstl_lightning.loop import training_loader
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.modules.supervised.linear_probe import probe
from pstl_lightning.modules.supervised.schedule import LEARNING_RATES, InverseSquareRoot, OneCycle
from pstl_lightning.modules.supervised.scoring import (
    Scorecard,
    labelled_dataset,
    log_matches,
    names_of,
    targets_of,
)
from pstl_lightning.networks.heads import scale_outputs, select_outputs
from pstl_lightning.networks.taps import taps_of, without_idle_taps
from pstl_lightning.packages import defines
from pstl_lightning.readout import Targets
from pstl_lightning.search import DatasetMetric
from pstl_lightning.seeding import derive_seed, run_seed, seeded
from pstl_lightning.tasks.task import Task

log = logging.getLogger(__name__)


class SupervisedModule(TransferModule, ABC):
    """Learn a ``task`` from ``(inputs, targets)`` batches. A subclass builds and feeds the ``network``.

    The network exists once the task has names for its outputs, which come from the data or with weights.

    Args:
        task: What the outputs mean.
        pretrained_rates: The peak rates that suit the published weights, or None to start from random ones.
        learning_rates: The user's rates to try on the target.
        learning_rate: The user's rate for the source and for a plain Trainer.
    """

    monitor = "val_score"
    monitor_mode = "max"
    network: nn.Module
    id_column: str
    """The heading of the samples' ids in ``predict``."""

    def __init__(
        self,
        task: Task,
        pretrained_rates: Sequence[float] | None,
        learning_rates: list[float] | None,
        learning_rate: float | None,
    ) -> None:
        super().__init__()
        self.task = task
        self.metric = task.metric
        self.mode = task.mode
        self.pretrained = pretrained_rates is not None
        self._given_rates = learning_rates, learning_rate
        default_rates = pretrained_rates or LEARNING_RATES
        self.learning_rates, self.learning_rate = check_rates(*self._given_rates, default_rates)
        self._schedule = OneCycle() if self.pretrained else InverseSquareRoot()
        self._training_samples = 1
        self._named = True
        """False while the outputs' names are made up, because their weights came with none."""
        self._built_while_scoring = False
        self._scorecards: list[Scorecard] = []
        self._cross_validated: tuple[Tensor, float] | None = None
        """A head's weights, and the scale that cross-validation found for them."""

    # What a kind of input supplies

    @property
    @abstractmethod
    def head_names(self) -> Sequence[str]:
        """The names of the network's parameters that have a row per output, a weight first."""

    @abstractmethod
    def _build(self, outputs: int) -> None:
        """Take a network with random weights."""

    @abstractmethod
    def _load_published(self) -> None:
        """Take the network with its published weights, and name its outputs."""

    @abstractmethod
    def _prepare(self, datamodule: LightningDataModule) -> None:
        """Have ``datamodule`` serve this network outside a Trainer. Inside one, it asks by itself."""

    @abstractmethod
    def _remember(self, datamodule: LightningDataModule | None, *parts: str) -> None:
        """Note that these parts of the split have shaped the weights, so that no test includes them."""

    # The network and its outputs

    def set_outputs(self, names: Sequence[str]) -> None:
        """Build the network with these outputs, or give them to a built one, which keeps those it knows."""
        if not self.task.names and self.pretrained:
            self._load_published()
        elif not self.task.names:
            self._draw_network(names)
        known = self.task.names
        if not self._named and len(names) == len(known):
            log.warning(f"The weights do not name their classes: taking them to be {', '.join(names)}.")
        else:
            log_matches(names, known)
            self._select_outputs(match_classes(names, known))
        self._name_outputs(names)

    def _draw_network(self, names: Sequence[str]) -> None:
        with seeded("network"):
            self._build(len(names))
        self._name_outputs(names)

    def _select_outputs(self, rows: list[int | None]) -> None:
        if rows == list(range(len(self.task.names))):
            return
        with torch.inference_mode(False):
            select_outputs(self.network, self.head_names, rows, derive_seed(run_seed(), "head"))
            if taps := taps_of(self.network):
                taps.select_outputs(rows)

    def _name_outputs(self, names: Sequence[str], made_up: bool = False) -> None:
        self.task.names = list(names)
        self._named = not made_up

    def _head_weights(self) -> Tensor:
        return self.network.get_parameter(self.head_names[0]).detach().to("cpu", copy=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = without_idle_taps(checkpoint["state_dict"])
        checkpoint["cross_validated"] = self._cross_validated

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint.get("cross_validated"):
            head, scale = saved
            self._cross_validated = head.cpu(), scale

    # The stages' hooks

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Give the network this data's outputs, and the data this network's preprocessing."""
        self._prepare(datamodule)
        loader = datamodule.train_dataloader()
        self._fit_to(names_of(loader, self.task), lambda: loader)
        self._training_samples = len(loader.dataset)

    def attach_to(self, datamodule: LightningDataModule) -> None:
        """Get ready to be scored on this data. Outputs that have names stay as they are."""
        if self.task.names and self._named:
            self._prepare(datamodule)
        else:
            self.adapt_to(datamodule)

    def _fit_to(self, names: Sequence[str], loader: Callable[[], Any]) -> None:
        """Take the training data's outputs and weights. Its ``loader`` is made only if those need it."""
        self.set_outputs(names)
        self.task.weigh(lambda: targets_of(loader()))
        self.task.to(next(self.network.parameters()))

    def begin_stage(self, stage: str, method: str) -> None:
        if method == "scratch" and self.pretrained:
            self._draw_network(self.task.names)
            self.learning_rates, _ = check_rates(*self._given_rates, LEARNING_RATES)
            self._schedule = InverseSquareRoot()

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        return self._schedule.trainer_defaults(self._training_samples)

    def search_fitness(self, batch: Sequence[Tensor]) -> Tensor:
        """Return the task's loss for each sample."""
        return self.task.loss(self(batch[0]), batch[1])

    def search_targets(self, batch: Sequence[Tensor]) -> Targets | None:
        return self.task.readout_targets(batch[1])

    def search_metric(self) -> DatasetMetric | None:
        """Return ``metric``, unless the loss already serves it."""
        metric = self.task.followed_metric()
        if metric is None:
            return None
        maximize = self.task.mode == "max"
        return DatasetMetric(metric, lambda module, batch: (module(batch[0]), batch[1]), maximize=maximize)

    def fit_probe(self, datamodule: LightningDataModule) -> None:
        """Fit the output layer alone, as the search's readout would with no taps."""
        head = self.head_names[0].rpartition(".")[0]
        if probe(self, self.network, head, datamodule.train_dataloader(), self.task).method != "default":
            self._cross_validated = self._head_weights(), 1.0
        self._learn_from(datamodule)

    def end_method(self, method: str, datamodule: LightningDataModule) -> bool:
        """Calibrate: by cross-validation if that made this head, and else on the validation samples."""
        scale = self._cross_validated_scale(method)
        if scale == 1:
            return False
        if scale is None:
            if not defines(datamodule, "val_dataloader"):
                return False
            self._prepare(datamodule)
            answers = self._score(_as_list(datamodule.val_dataloader())[0]).answers()
            scale = self.task.calibration(answers)
            self._remember(datamodule, "val")
        scale_outputs(self.network, self.head_names, scale)
        self._cross_validated = None
        return True

    def _cross_validated_scale(self, method: str) -> float | None:
        # These could have only a source's evidence, which is about other data.
        if self._cross_validated is None or method in ("zero_shot", "finetune"):
            return None
        head, scale = self._cross_validated
        return scale if torch.equal(head, self._head_weights()) else None

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Write the task's report on all held-out samples, from the last test if it was on them."""
        datamodule = copy.copy(datamodule)
        self._prepare(datamodule)
        loader = data_hooks(datamodule).full_test_dataloader()
        card = next((card for card in self._scorecards if card.covers(loader)), None) or self._score(loader)
        return self.task.report(card.answers(), folder)

    # Training

    def setup(self, stage: str) -> None:
        if stage == "fit":
            names = self.task.names or names_of(training_loader(self.trainer), self.task)
            self._fit_to(names, lambda: training_loader(self.trainer))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # The fused step is several times faster, but Lightning cannot clip its gradients in mixed precision.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        decay = self._schedule.weight_decay
        optimizer = torch.optim.AdamW(trained, self.learning_rate, weight_decay=decay, fused=fused)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: self._schedule.rate_factor(done + 1, self.trainer)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_start(self) -> None:
        self._learn_from(self.trainer.datamodule)  # type: ignore[attr-defined]
        dataset = labelled_dataset(self.trainer.train_dataloader)
        if dataset is not None and dataset.classes != self.task.names:
            raise InputError("The network has other classes than the data. Call adapt_to(datamodule) first.")

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self.search_fitness(batch).mean()
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[1]))
        return loss

    def on_fit_end(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(own, ParameterSearch) and own.summary().get("calibrated") for own in callbacks):
            self._cross_validated = self._head_weights(), 1.0

    def _learn_from(self, datamodule: LightningDataModule | None) -> None:
        self._remember(datamodule, "train", "val")
        self._scorecards = []

    # Scoring and predicting

    def on_validation_start(self) -> None:
        self._begin_scoring(self.trainer.val_dataloaders)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scorecards[dataloader_idx].update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_start(self) -> None:
        self._begin_scoring(self.trainer.test_dataloaders)

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[Any]]:
        """Return the task's columns, after the samples' ids if the batch has them in place of targets."""
        inputs, *rest = batch if isinstance(batch, list | tuple) else [batch]
        ids = {self.id_column: list(rest[0])} if rest and isinstance(rest[0][0], str) else {}
        return ids | self.task.columns(self(inputs))

    def teardown(self, stage: str) -> None:
        # Lightning takes out of eval mode only the layers that existed when it began to score.
        if self._built_while_scoring:
            self._built_while_scoring = False
            self.train(self.training)

    def _begin_scoring(self, given: Any) -> None:
        loaders = _as_list(given)
        if not self.task.names:
            self.set_outputs(names_of(loaders[0], self.task))
            self._built_while_scoring = True
        self._scorecards = [Scorecard(self.task, loader) for loader in loaders]

    def _log_scores(self, prefix: str) -> None:
        for index, card in enumerate(self._scorecards):
            if not card.samples:
                continue
            suffix = f"/dataloader_idx_{index}" if len(self._scorecards) > 1 else ""
            # Our loaders give all ranks the same score, which max keeps exact; other loaders are sharded.
            reduce = "mean" if card.dataset is None else "max"
            for name, value in self.task.scores(card.answers(), testing=prefix == "test").items():
                self.log(
                    f"{prefix}_{name}{suffix}",
                    value.to(self.device),
                    prog_bar=name == self.task.metric,
                    sync_dist=True,
                    reduce_fx=reduce,
                )

    @torch.no_grad()
    def _score(self, loader: Any) -> Scorecard:
        card = Scorecard(self.task, loader)
        was_training = self.training
        self.eval()
        for inputs, targets, *_ in loader:
            card.update(self(inputs.to(self.device)), targets)
        self.train(was_training)
        return card


def _as_list(loaders: Any) -> list[Any]:
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]
