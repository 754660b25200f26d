"""The LightningModule that trains, scores and predicts with a network and a task."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.contracts import TransferModule, data_hooks
from pstl_lightning.datamodules.class_names import match_classes
from pstl_lightning.datamodules.splits.samples import Indices
from pstl_lightning.datamodules.supervised.datamodule import SupervisedDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.loop import training_loader
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.modules.supervised.linear_probe import probe
from pstl_lightning.modules.supervised.metadata import trained_on
from pstl_lightning.modules.supervised.schedule import LEARNING_RATES, InverseSquareRoot, OneCycle
from pstl_lightning.modules.supervised.scoring import (
    Scorecard,
    kind_of,
    labelled_dataset,
    log_matches,
    names_of,
    outputs_of,
    targets_of,
)
from pstl_lightning.networks.heads import scale_outputs, select_outputs
from pstl_lightning.networks.taps import taps_of, without_idle_taps
from pstl_lightning.packages import defines
from pstl_lightning.readout import Targets
from pstl_lightning.search import DatasetMetric
from pstl_lightning.seeding import derive_seed, run_seed, seeded
from pstl_lightning.tasks.goals import Goal
from pstl_lightning.tasks.task import Answers, Kind, with_columns

log = logging.getLogger(__name__)

SAVED = "supervised"


class SupervisedModule(TransferModule, ABC):
    """Learn a ``task`` from ``(inputs, targets)`` batches. A subclass builds and feeds the ``network``.

    The network exists once the task has names for its outputs, which come from the data or with weights. So
    does the kind of task. ``forward`` must end by calling the task on the head's outputs.

    ``trained_on`` holds a hash of each sample that the weights have learnt from. It travels with them, so
    that no later split can test on one.

    Args:
        goal: Which tasks it learns, and by which metric.
        pretrained_rates: The peak rates that suit the published weights, or None to start from random ones.
        learning_rates: The user's rates to try on the target.
        learning_rate: The user's rate for the source and for a plain Trainer.
    """

    monitor = "val_score"
    monitor_mode = "max"
    batch_kind: str
    wants_numbers = False
    """Whether it is a regressor, for which a DataModule reads the labels as numbers."""
    network: nn.Module
    id_column: str
    """The heading of the samples' ids in ``predict``."""

    def __init__(
        self,
        goal: Goal,
        pretrained_rates: Sequence[float] | None,
        learning_rates: list[float] | None,
        learning_rate: float | None,
    ) -> None:
        super().__init__()
        self._goal = goal
        self._take_task(goal.usual_kind)
        self.trained_on: Indices = np.empty(0, np.int64)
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

    # The task, the network and its outputs

    def set_outputs(self, names: Sequence[str], kind: Kind | None = None) -> list[int]:
        """Build the network with these outputs, or give them to a built one, which keeps those it knows.

        Return which outputs are new. Without a ``kind`` of task, the present one stays if the goal allows.
        """
        if not self.task.names and not self.pretrained:
            self._take_task(kind or self.task.kind)
            self._draw_network(names)
            return list(range(len(names)))
        if not self.task.names:
            self._load_published()
        before = self.task
        if kind is None:
            kind = before.kind if self._goal.allows(before.kind) else self._goal.usual_kind
        if kind != before.kind:
            self._take_task(kind)
        rows: list[int | None]
        if not self.task.can_keep(before):
            rows = [None] * len(names)
        elif not self._named and len(names) == len(before.names):
            log.warning(f"The weights do not name their classes: taking them to be {', '.join(names)}.")
            rows = list(range(len(names)))
        else:
            log_matches(names, before.names)
            rows = match_classes(names, before.names)
        if rows != list(range(len(before.names))):
            self._select_outputs(rows)
        self._name_outputs(names)
        return [output for output, row in enumerate(rows) if row is None]

    def _take_task(self, kind: Kind) -> None:
        """Begin a task of this kind, whose outputs have no names yet."""
        self.task = self._goal.task(kind, self.batch_kind).to(self.device).train(self.training)
        self.metric = self.task.metric
        self.mode = self.task.mode

    def _draw_network(self, names: Sequence[str]) -> None:
        with seeded("network"):
            self._build(len(names))
        self._name_outputs(names)

    def _select_outputs(self, rows: list[int | None]) -> None:
        self.task.keep_outputs(rows)
        with torch.inference_mode(False):
            select_outputs(self.network, self.head_names, rows, derive_seed(run_seed(), "head"))
            if taps := taps_of(self.network):
                taps.select_outputs(rows)

    def _name_outputs(self, names: Sequence[str], made_up: bool = False) -> None:
        self.task.names = list(names)
        self._named = not made_up

    def _head_weights(self) -> Tensor:
        return self.network.get_parameter(self.head_names[0]).detach().to("cpu", copy=True)

    def _start_at_prior(self, outputs: Sequence[int]) -> None:
        """Spare new outputs the many steps that it takes to learn how rare their labels are."""
        start = self.task.starting_outputs()
        bias = self.network.get_parameter(self.head_names[-1])
        if start is not None and bias.ndim == 1:
            bias.data[list(outputs)] = start[list(outputs)].to(bias)

    # What travels with the weights

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = without_idle_taps(checkpoint["state_dict"])
        checkpoint["cross_validated"] = self._cross_validated
        checkpoint[SAVED] = {
            "task": self.task.kind,
            "classes": list(self.task.names),
            "trained_on": torch.tensor(self.trained_on),
            **self.task.state(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take the task and its names. A subclass then builds a network with as many outputs."""
        if cross_validated := checkpoint.get("cross_validated"):
            head, scale = cross_validated
            self._cross_validated = head.cpu(), scale
        saved = checkpoint[SAVED]
        self._restore_task(saved["task"], saved["classes"], saved)
        self._named = True
        self.trained_on = saved["trained_on"].cpu().numpy()

    def _weights_metadata(self) -> dict[str, str]:
        """Return what a safetensors file says about the task, and about the samples that were learnt."""
        return self.task.metadata() | {"trained_on": self.trained_on.astype(">i8").tobytes().hex()}

    def _import_metadata(self, metadata: Mapping[str, str]) -> None:
        """Take those back, once the outputs have their names. Other programs' files have neither."""
        self.trained_on = trained_on(metadata)
        if "classes" in metadata and self._named:
            self._restore_task(metadata.get("task", "multiclass"), self.task.names, metadata)

    def _restore_task(self, kind: Any, names: Sequence[str], state: Mapping[str, Any]) -> None:
        # A resumed fit has already weighed the task that it has.
        if kind != self.task.kind:
            self._take_task(kind)
        self.task.names = list(names)
        self.task.load_state(state)

    def _prepare(self, datamodule: LightningDataModule) -> None:
        """Have ``datamodule`` serve this network outside a Trainer. Inside one, it asks by itself."""
        if isinstance(datamodule, SupervisedDataModule):
            datamodule.serve(self)
            datamodule.never_test_on(self.trained_on)

    def _remember(self, datamodule: LightningDataModule | None, *parts: str) -> None:
        """Note that these parts of the split have shaped the weights, so that no test includes them."""
        if isinstance(datamodule, SupervisedDataModule):
            self.trained_on = np.union1d(self.trained_on, datamodule.digests(*parts))

    # The stages' hooks

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Give the network this data's outputs, and the data this network's preprocessing."""
        self._prepare(datamodule)
        loader = datamodule.train_dataloader()
        self._fit_to(names_of(loader, self.task), kind_of(loader), lambda: loader)
        self._training_samples = len(loader.dataset)

    def attach_to(self, datamodule: LightningDataModule) -> None:
        """Get ready to be scored on this data. Outputs that have names stay as they are."""
        if self.task.names and self._named:
            self._prepare(datamodule)
        else:
            self.adapt_to(datamodule)

    def _fit_to(self, names: Sequence[str], kind: Kind | None, loader: Callable[[], Any]) -> None:
        """Take the training data's outputs and weights. Its ``loader`` is made only if those need it."""
        if kind is not None:
            self._goal.require(kind)
        new = self.set_outputs(names, kind)
        self.task.learn(lambda: targets_of(loader()))
        self.task.to(next(self.network.parameters()).device)
        self._start_at_prior(new)

    def begin_stage(self, stage: str, method: str) -> None:
        if method == "scratch" and self.pretrained:
            self._draw_network(self.task.names)
            self._start_at_prior(range(len(self.task.names)))
            self.learning_rates, _ = check_rates(*self._given_rates, LEARNING_RATES)
            self._schedule = InverseSquareRoot()

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        return self._schedule.trainer_defaults(self._training_samples)

    def search_fitness(self, batch: Sequence[Any]) -> Tensor:
        """Return the task's loss for each sample."""
        return self.task.loss(outputs_of(self, batch[0]), batch[1])

    def search_targets(self, batch: Sequence[Any]) -> Targets | None:
        return self.task.readout_targets(batch[1])

    def search_metric(self) -> DatasetMetric | None:
        """Return ``metric``, unless the loss already serves it."""
        metric = self.task.followed_metric()
        if metric is None:
            return None
        maximize = self.task.mode == "max"
        return DatasetMetric(
            metric, lambda module, batch: (outputs_of(module, batch[0]), batch[1]), maximize=maximize
        )

    def fit_probe(self, datamodule: LightningDataModule) -> None:
        """Fit the output layer alone, as the search's readout would with no taps."""
        head = self.head_names[0].rpartition(".")[0]
        if probe(self, self.network, head, datamodule.train_dataloader(), self.task).method != "default":
            self._cross_validated = self._head_weights(), 1.0
        self._learn_from(datamodule)

    def end_method(self, method: str, datamodule: LightningDataModule) -> bool:
        """Calibrate and set thresholds: by cross-validation if that made this head, else by validation."""
        scale = self._cross_validated_scale(method)
        if scale == 1:
            return False
        if scale is None:
            if not defines(datamodule, "val_dataloader"):
                return False
            self._prepare(datamodule)
            answers = self._score(_as_list(datamodule.val_dataloader())[0]).answers()
            scale = self.task.calibration(answers)
            self.task.decide(answers._replace(outputs=scale * answers.outputs))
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
            self._fit_to_trainer(lambda: training_loader(self.trainer))

    def _fit_to_trainer(self, loader: Callable[[], Any]) -> None:
        """Fit to the Trainer's training data if its DataModule is ours, and else to ``loader``."""
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(datamodule, SupervisedDataModule):
            self._fit_to(datamodule.classes, datamodule.kind, datamodule.train_dataloader)
        elif self.task.names:
            self._fit_to(self.task.names, None, loader)
        else:
            made = loader()
            self._fit_to(names_of(made, self.task), kind_of(made), lambda: made)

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

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor:
        loss = self.search_fitness(batch).mean()
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[1]))
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """A search's generation is one batch. Its thresholds must be there for validation and checkpoints."""
        for search in self._searches():
            if (evidence := search.evidence) is not None:
                self.task.decide(Answers(evidence.outputs, evidence.targets, self.task.names))

    def on_fit_end(self) -> None:
        if any(search.summary().get("calibrated") for search in self._searches()):
            self._cross_validated = self._head_weights(), 1.0

    def _searches(self) -> list[ParameterSearch]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, ParameterSearch)]

    def _learn_from(self, datamodule: LightningDataModule | None) -> None:
        self._remember(datamodule, "train", "val")
        self._scorecards = []

    # Scoring and predicting

    def on_validation_start(self) -> None:
        self._begin_scoring(self.trainer.val_dataloaders)

    def validation_step(self, batch: Sequence[Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scorecards[dataloader_idx].update(outputs_of(self, batch[0]), batch[1])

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
        return with_columns(ids, self.task.columns(outputs_of(self, inputs)))

    def teardown(self, stage: str) -> None:
        # Lightning takes out of eval mode only the layers that existed when it began to score.
        if self._built_while_scoring:
            self._built_while_scoring = False
            self.train(self.training)

    def _begin_scoring(self, given: Any) -> None:
        loaders = _as_list(given)
        if not self.task.names:
            self._fit_to_trainer(lambda: loaders[0])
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
            card.update(outputs_of(self, move_data_to_device(inputs, self.device)), targets)
        self.train(was_training)
        return card


def _as_list(loaders: Any) -> list[Any]:
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]
