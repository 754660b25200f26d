"""The LightningModule of the image domain."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.callbacks.parameter_search import ParameterSearch
from pstl_lightning.datamodules.images.datamodule import LABELLED, ImageDataModule
from pstl_lightning.datamodules.images.dataset import ImageDataset
from pstl_lightning.errors import InputError
from pstl_lightning.loop import training_loader
from pstl_lightning.modules.image_classifier.linear_probe import probe
from pstl_lightning.modules.image_classifier.metrics import METRICS, probabilities
from pstl_lightning.modules.image_classifier.scoring import ImageScoringModule, classes_of
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.networks.heads import has_batch_norm, output_tensors
from pstl_lightning.search import DatasetMetric
from pstl_lightning.seeding import seeded

LEARNING_RATES = (3e-4, 1e-3, 3e-3)
BATCH_NORM_RATES, LAYER_NORM_RATES = (7e-4, 2e-3), (2e-5, 1e-4)
"""For pretrained weights. BatchNorm undoes a filter's scale, so those networks want far larger steps."""
CYCLE_EPOCHS, CYCLE_IMAGES, CYCLE_WARM_UP, WEIGHT_DECAY = 30, 360, 0.25, 0.01
PATIENCE = 20
WHOLE_CYCLE: dict[str, Any] = {"patience": None, "keep_last": True}
WARM_UP_STEPS, DECAY_FROM_EPOCH = 36, 3
IMAGES_PER_STAGE = 220_000
MIN_EPOCHS, MAX_EPOCHS = 4, 200


class ImageClassifier(ImageScoringModule):
    """Classify ``(images, labels)`` batches, with images in 0..1. The classes come from the data.

    Example::

        model = ImageClassifier("timm/resnet18.a1_in1k", metric="f1")
        Trainer(max_epochs=25, callbacks=[ParameterSearch()]).fit(model, ImageFolderDataModule("photos"))

    Args:
        backbone: ``cifarnet``, ``stochasticnet``, ``timm/NAME`` or ``torchvision/NAME``.
        pretrained: Start from the library's published weights. Default: true for timm and torchvision.
        image_size: Height and width that the network reads. Default: its own, with its own cropping.
        learning_rates: Peak rates to try on the target; the one that validates best is kept. Default: 3e-4,
            1e-3 and 3e-3. For pretrained weights, 7e-4 and 2e-3 with BatchNorm, or else 2e-5 and 1e-4.
        learning_rate: The rate for the source and in your own Trainer. Default: the middle one of
            ``learning_rates``. Given alone, it is also the only rate tried on the target.
        transfer: ``all`` adapts every layer. ``convolutions`` freezes the source's convolutions, and
            ``finetune`` then trains newly drawn dense layers on them.
        classes: Class names or their number, to build the network at once instead of from the data.
        taps: Let the search read every layer. False keeps the bare architecture. Default: true for timm and
            torchvision networks that end in a linear layer.
        metric: What every method is selected and scored by, and what the search follows: ``accuracy``, or the
            mean over classes of ``f1``, ``auroc`` or recall (``balanced_accuracy``).
        class_weights: ``balanced`` makes each class count the same in every method's loss, however rare.
    """

    def __init__(
        self,
        backbone: str = "cifarnet",
        pretrained: bool | None = None,
        image_size: int | None = None,
        learning_rates: list[float] | None = None,
        learning_rate: float | None = None,
        transfer: Literal["all", "convolutions"] = "all",
        classes: int | list[str] | None = None,
        taps: bool | None = None,
        metric: Literal["accuracy", "f1", "auroc", "balanced_accuracy"] = "accuracy",
        class_weights: Literal["balanced"] | None = None,
    ) -> None:
        super().__init__(backbone, pretrained, image_size, taps, metric)
        self.save_hyperparameters(ignore="classes")
        if transfer not in ("all", "convolutions"):
            raise InputError(f"transfer: choose all or convolutions, not {transfer!r}.")
        if class_weights not in (None, "balanced"):
            raise InputError(f"class_weights: give balanced or leave it out, not {class_weights!r}.")
        self.transfer, self.class_weights = transfer, class_weights
        self._loss_weights: Tensor | None
        self.register_buffer("_loss_weights", None, persistent=False)
        self._one_cycle, self._given_rates = self.pretrained, (learning_rates, learning_rate)
        default: Sequence[float] = LEARNING_RATES
        if self.pretrained:
            default = BATCH_NORM_RATES if has_batch_norm(self.backbone) else LAYER_NORM_RATES
        self.learning_rates, self.learning_rate = check_rates(*self._given_rates, default)
        self._train_images = 1
        if classes:
            self.set_classes([str(n) for n in range(classes)] if isinstance(classes, int) else classes)

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Give the network this data's classes, and the data this network's image size."""
        if isinstance(datamodule, ImageDataModule):
            self.pixel_ranges = datamodule.training_ranges
        loader = self._serving(datamodule).train_dataloader()
        self.set_classes(classes_of(loader))
        self._weigh_classes(lambda: loader)
        self._train_images = len(loader.dataset)

    def attach_to(self, datamodule: LightningDataModule) -> None:
        """Get ready to be scored on this data. Outputs that have names stay as they are."""
        if self.classes and self._named:
            self._serving(datamodule)
        else:
            self.adapt_to(datamodule)

    def begin_stage(self, stage: str, method: str) -> None:
        if method == "scratch":
            if self.pretrained:
                self.draw_network(self.classes)
                self.learning_rates = check_rates(*self._given_rates, LEARNING_RATES)[0]
                self._one_cycle = False
        elif stage != "source" and self.transfer == "convolutions":
            self.network.requires_grad_(False)
            with seeded("dense layers"):
                for layer in self.network.modules():
                    if isinstance(layer, nn.Linear):
                        layer.requires_grad_(True)
                        if method == "finetune":
                            layer.reset_parameters()

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        epochs, stopping = IMAGES_PER_STAGE // self._train_images, {"patience": PATIENCE}
        if self._one_cycle:
            epochs, stopping = round(CYCLE_EPOCHS * math.sqrt(CYCLE_IMAGES / self._train_images)), WHOLE_CYCLE
        return {"max_epochs": min(max(epochs, MIN_EPOCHS), MAX_EPOCHS), **stopping}

    def search_fitness(self, batch: Sequence[Tensor]) -> Tensor:
        """Return each image's cross-entropy, times its class's weight."""
        return F.cross_entropy(self(batch[0]), batch[1], self._loss_weights, reduction="none")

    def search_metric(self) -> DatasetMetric | None:
        """Return ``metric``, unless it is accuracy, which the cross-entropy already serves."""
        if self.metric == "accuracy" or len(self.classes) < 2:
            return None
        metric = METRICS[self.metric]
        return DatasetMetric(
            lambda logits, labels: metric(probabilities(logits), labels),
            lambda module, batch: (module(batch[0]), batch[1]),
            maximize=True,
        )

    def fit_probe(self, datamodule: LightningDataModule) -> None:
        """Fit the output layer alone, by cross-validated logistic regression on augmented copies."""
        head = self.network.get_submodule(output_tensors(self.backbone)[0].rpartition(".")[0])
        scale = probe(self, head, datamodule.train_dataloader(), self.metric, self._loss_weights)
        self._cross_validated = self._head_weights(), scale
        self._learn_from(datamodule)

    def setup(self, stage: str) -> None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit" and isinstance(datamodule, ImageDataModule):
            self.set_classes(datamodule.classes)
            self.pixel_ranges = datamodule.training_ranges
            self._weigh_classes(datamodule.train_dataloader)
        elif stage == "fit":
            if not self.classes:
                self.set_classes(classes_of(training_loader(self.trainer)))
            self._weigh_classes(lambda: training_loader(self.trainer))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # The fused step is several times faster, but Lightning cannot clip its gradients in mixed precision.
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        decay = WEIGHT_DECAY * self._one_cycle
        optimizer = torch.optim.AdamW(trained, self.learning_rate, weight_decay=decay, fused=fused)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._rate_factor(step + 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _rate_factor(self, step: int) -> float:
        """Warm up, then decay: to zero for pretrained weights, and otherwise by the square root of time."""
        if self._one_cycle and 0 < (steps := self.trainer.estimated_stepping_batches) < math.inf:
            done = min(step / (steps + 1), 1.0)
            cooled = (done - CYCLE_WARM_UP) / (1 - CYCLE_WARM_UP)
            return done / CYCLE_WARM_UP if cooled < 0 else (1 + math.cos(math.pi * cooled)) / 2
        steps = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        decay_from = DECAY_FROM_EPOCH * steps
        return min(step / min(WARM_UP_STEPS, max(decay_from, 1)), 1.0, math.sqrt(decay_from / step))

    def on_train_start(self) -> None:
        self._learn_from(self.trainer.datamodule)  # type: ignore[attr-defined]
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        if isinstance(dataset, ImageDataset) and dataset.classes != self.classes:
            raise InputError("The network has other classes than the data. Call adapt_to(datamodule) first.")

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self.search_fitness(batch).mean()
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[1]))
        return loss

    def on_fit_end(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(own, ParameterSearch) and own.summary().get("calibrated") for own in callbacks):
            self._cross_validated = self._head_weights(), 1.0

    def _weigh_classes(self, training: Callable[[], Any]) -> None:
        """Give each class the same total weight, and the training images a mean weight of 1."""
        if self.class_weights:
            counts = _labels_of(training()).bincount(minlength=len(self.classes))
            weights = counts.sum() / (counts.count_nonzero() * counts.clamp_min(1))
            self._loss_weights = weights.to(self.pixel_mean)

    def _learn_from(self, datamodule: LightningDataModule | None) -> None:
        if isinstance(datamodule, ImageDataModule):
            self.trained_on = np.union1d(self.trained_on, datamodule.digests(*LABELLED))
        self._loaders, self._scorecards = [], []


def _labels_of(loader: Any) -> Tensor:
    if isinstance(dataset := getattr(loader, "dataset", None), ImageDataset):
        return torch.from_numpy(dataset.images.labels[dataset.indices])
    return torch.cat([batch[1] for batch in loader])
