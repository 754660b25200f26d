"""The part of ``ImageClassifier`` that answers: its scores, probabilities, predictions and export."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader

from pstl_lightning.contracts import Exportable, data_hooks
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.dataset import ImageDataset
from pstl_lightning.errors import InputError
from pstl_lightning.modules.image_classifier.calibration import fit_scale, scale_outputs
from pstl_lightning.modules.image_classifier.diagrams import draw_confusion, draw_reliability
from pstl_lightning.modules.image_classifier.metrics import METRICS, Scorecard
from pstl_lightning.modules.image_classifier.network import ImageNetworkModule
from pstl_lightning.networks.heads import output_tensors


class ImageScoringModule(ImageNetworkModule):
    """A network that is validated, tested and selected by ``metric``."""

    metric: str
    mode = "max"
    monitor, monitor_mode = "val_score", "max"

    def __init__(
        self, backbone: str, pretrained: bool | None, image_size: int | None, taps: bool | None, metric: str
    ) -> None:
        super().__init__(backbone, pretrained, image_size, taps)
        if metric not in METRICS:
            raise InputError(f"metric: choose from {', '.join(METRICS)}, not {metric!r}.")
        self.metric = metric
        self._built_while_scoring = False
        self._scorecards: list[Scorecard] = []
        self._loaders: list[Any] = []
        self._cross_validated: tuple[Tensor, float] | None = None
        """A head's weights, and the scale that cross-validation found for them."""

    def end_method(self, method: str, datamodule: LightningDataModule) -> bool:
        """Calibrate: by cross-validation if that made this head, and else on the validation images."""
        head, scale = self._cross_validated or (torch.empty(0), 1.0)
        # These could have only a source's evidence, which is about other data.
        if method in ("zero_shot", "finetune") or not torch.equal(head, self._head_weights()):
            if not is_overridden("val_dataloader", datamodule):
                return False
            loaders = self._serving(datamodule).val_dataloader()
            first = loaders[0] if isinstance(loaders, list | tuple) else loaders
            scale = fit_scale(*self._score(first).outputs())
            if isinstance(datamodule, ImageDataModule):
                self.trained_on = np.union1d(self.trained_on, datamodule.digests("val"))
        elif scale == 1:
            return False
        scale_outputs(self.network, output_tensors(self.backbone), scale)
        self._cross_validated = None
        return True

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Draw all held-out images' confusion and calibration, from the last test if it was on them."""
        loader = data_hooks(self._serving(copy.copy(datamodule))).full_test_dataloader()
        just_tested = zip(self._loaders, self._scorecards, strict=True)
        card = next((card for other, card in just_tested if _same_images(loader, other, card)), None)
        card = card or self._score(loader)
        (confidence, right), error = card.confidences(), card.calibration_error()
        draw_confusion(card.confusion().numpy(), card.names, folder / "confusion.png")
        draw_reliability(confidence.numpy(), right.numpy(), error, folder / "reliability.png")
        return {"ece": error}

    def export_model(self) -> Exportable:
        """Return the network from images in 0..1 to logits. It normalises them itself."""
        metadata = self.export_weights()[1]
        del metadata["trained_on"]
        left_to_do = vars(self.preprocessing) | {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
        metadata["preprocessing"] = json.dumps(left_to_do)
        return Exportable(self, (torch.rand(2, 3, *self.preprocessing.shape),), ["logits"], metadata)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["cross_validated"] = self._cross_validated

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if saved := checkpoint.get("cross_validated"):
            self._cross_validated = saved[0].cpu(), saved[1]

    def teardown(self, stage: str) -> None:
        # Lightning takes out of eval mode only the layers that existed when it began to score.
        if self._built_while_scoring:
            self._built_while_scoring = False
            self.train(self.training)

    def on_validation_start(self) -> None:
        self._begin_scoring(self.trainer.val_dataloaders)

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scorecards[dataloader_idx].update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val", ["accuracy"])

    def on_test_start(self) -> None:
        self._begin_scoring(self.trainer.test_dataloaders)

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_scores("test", list(METRICS))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> dict[str, list[Any]]:
        """Return the columns ``class`` and ``probability``, after ``file`` if the batch names its images."""
        images, *rest = [batch] if isinstance(batch, Tensor) else batch
        probability, best = self(images).float().softmax(1).max(1)
        files = {"file": list(rest[0])} if rest and isinstance(rest[0][0], str) else {}
        rounded = [round(value, 6) for value in probability.tolist()]
        return {**files, "class": [self.classes[index] for index in best.tolist()], "probability": rounded}

    def _head_weights(self) -> Tensor:
        return self.network.get_parameter(output_tensors(self.backbone)[0]).detach().to("cpu", copy=True)

    @torch.no_grad()
    def _score(self, loader: Any) -> Scorecard:
        card, was_training = self._scorecard(loader), self.training
        for images, labels, *_ in loader:
            card.update(self.eval()(images.to(self.device)), labels.to(self.device))
        self.train(was_training)
        return card

    def _begin_scoring(self, loaders: Any) -> None:
        self._loaders = list(loaders) if isinstance(loaders, list | tuple) else [loaders]
        if not self.classes:
            self.set_classes(classes_of(self._loaders[0]))
            self._built_while_scoring = True
        self._scorecards = [self._scorecard(loader) for loader in self._loaders]

    def _scorecard(self, loader: Any) -> Scorecard:
        dataset = getattr(loader, "dataset", None)
        classes = dataset.classes if isinstance(dataset, ImageDataset) else self.classes
        self._say_matches(classes)
        return Scorecard(self.classes, classes, self.device)

    def _log_scores(self, prefix: str, metrics: list[str]) -> None:
        for index, (loader, card) in enumerate(zip(self._loaders, self._scorecards, strict=True)):
            suffix = f"/dataloader_idx_{index}" if len(self._loaders) > 1 else ""
            # Our loaders give all ranks the same score, which max keeps exact; other loaders are sharded.
            reduce = "max" if isinstance(getattr(loader, "dataset", None), ImageDataset) else "mean"
            for name, value in card.scores(self.metric, metrics).items() if card.images else ():
                shown = name == self.metric
                self.log(f"{prefix}_{name}{suffix}", value, prog_bar=shown, sync_dist=True, reduce_fx=reduce)

    def _serving(self, datamodule: LightningDataModule) -> LightningDataModule:
        """Have ``datamodule`` serve this network outside a Trainer. Inside one, it asks by itself."""
        if isinstance(datamodule, ImageDataModule):
            datamodule.preprocessing, datamodule.pixel_ranges = self.preprocessing, self.pixel_ranges
            datamodule.never_test_on(self.trained_on)
        return datamodule


def classes_of(loader: Any) -> list[str]:
    """Return the data set's class names, or else number the labels that the loader yields."""
    names = getattr(getattr(loader, "dataset", None), "classes", None)
    if names is None:
        names = range(1 + max(int(batch[1].max()) for batch in loader))
    return [str(name) for name in names]


def _same_images(loader: DataLoader[Any], other: Any, card: Scorecard) -> bool:
    ours, theirs = loader.dataset, getattr(other, "dataset", None)
    return (
        isinstance(ours, ImageDataset)
        and isinstance(theirs, ImageDataset)
        and ours.images is theirs.images
        and ours.indices is theirs.indices
        and card.images == len(ours)
    )
