"""The half of ``ImageClassifier`` that owns the network: building it, its classes and its weights."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.contracts import TransferModule
from pstl_lightning.datamodules.class_names import describe_matches, match_classes
from pstl_lightning.datamodules.images.pixels import Ranges
from pstl_lightning.datamodules.images.sets import Indices
from pstl_lightning.errors import InputError
from pstl_lightning.modules.image_classifier.weights import (
    class_names,
    json_entry,
    load_network,
    pixel_ranges,
    trained_on,
)
from pstl_lightning.networks.backbones.images import Backbone, OwnBackbone, find_backbone
from pstl_lightning.networks.heads import output_tensors, select_outputs
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.networks.taps import add_taps, is_tap, taps_of, without_idle_taps
from pstl_lightning.seeding import derive_seed, run_seed, seeded

log = logging.getLogger(__name__)


class ImageNetworkModule(TransferModule):
    """A backbone with named outputs. ``network`` exists once ``classes`` is not empty.

    ``trained_on`` holds a hash of each picture that the weights have learnt from. It travels with them, so
    that no later split can test on one. So does ``pixel_ranges``, the black and white of each depth of image.
    """

    batch_kind = "images"
    network: nn.Module
    preprocessing: Preprocessing
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self, backbone: str, pretrained: bool | None, image_size: int | None, taps: bool | None
    ) -> None:
        super().__init__()
        self._taps = taps
        self._image_size = image_size
        self._use(find_backbone(backbone, image_size))
        published = not isinstance(self.backbone, OwnBackbone)
        if pretrained and not published:
            raise InputError(
                f"pretrained: {backbone} has no published weights. Give source or source_weights."
            )
        self.pretrained = published if pretrained is None else pretrained
        self.classes: list[str] = []
        self.trained_on: Indices = np.empty(0, np.int64)
        self.pixel_ranges: Ranges = {}
        self._named = True

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for (images, 1 or 3 channels, height, width) in 0..1."""
        if not self.classes:
            raise InputError("The network is not built yet. Pass classes=, or call adapt_to(datamodule).")
        if images.shape[-2:] != self.preprocessing.shape:
            images = F.interpolate(images, self.preprocessing.shape, mode="bilinear", antialias=True)
        images = (images - self.pixel_mean) / self.pixel_std
        if not isinstance(self.backbone, OwnBackbone):
            images = images.contiguous(memory_format=torch.channels_last)  # A fifth faster on a CPU.
        logits: Tensor = self.network(images)
        return logits

    def set_classes(self, classes: Sequence[str]) -> None:
        """Build the network for these classes, or give a built one these outputs, keeping those it knows."""
        if not self.classes and self.pretrained:
            self._load(self.backbone.published_weights(), {})
        elif not self.classes:
            self.draw_network(classes)
        rows = match_classes(classes, self.classes)
        if not self._named and len(classes) == len(self.classes):
            log.warning(f"The weights do not name their classes: taking them to be {', '.join(classes)}.")
            rows = list(range(len(classes)))
        else:
            self._say_matches(classes)
        if rows != list(range(len(self.classes))):
            with torch.inference_mode(False):
                head = output_tensors(self.backbone)
                select_outputs(self.network, head, rows, derive_seed(run_seed(), "head"))
                if taps := taps_of(self.network):
                    taps.select_outputs(rows)
        self.classes, self._named = list(classes), True

    def _say_matches(self, classes: Sequence[str]) -> None:
        if list(classes) != self.classes:
            matches = describe_matches(classes, self.classes, match_classes(classes, self.classes))
            log.info(f"Classes, against the {len(self.classes)} outputs of the weights: {matches}.")

    def draw_network(self, classes: Sequence[str], drawn: bool = True) -> None:
        """Replace the network by one with random weights from the run's seed, or zeros if not ``drawn``."""
        with seeded("network"):
            self._take(self.backbone.checked_build(len(classes), drawn))
        self.classes, self._named = list(classes), True

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = without_idle_taps(checkpoint["state_dict"])
        checkpoint["image_network"] = {
            "backbone": self.backbone.name,
            "image_size": self.backbone.image_size,
            "classes": list(self.classes),
            "preprocessing": dict(vars(self.preprocessing)),
            "pixel_ranges": dict(self.pixel_ranges),
            "trained_on": torch.tensor(self.trained_on),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("image_network")
        if saved is None:
            # Somebody else's checkpoint: take its weights, and hand them back under this module's names.
            self.import_weights(checkpoint["state_dict"], {})
            checkpoint["state_dict"] = self.state_dict()
            return
        before = self.backbone
        self._adopt(saved["backbone"], saved["image_size"], saved.get("preprocessing", {}))
        # A network that fits stays, because a resumed stage has already frozen parts of it.
        if self.backbone != before or len(saved["classes"]) != len(self.classes):
            self.draw_network(saved["classes"], drawn=False)
        self.classes, self._named = list(saved["classes"]), True
        self.trained_on = saved["trained_on"].cpu().numpy()
        self.pixel_ranges = saved.get("pixel_ranges", {})

    def import_weights(self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """Take the weights of a file from ``export_weights``, timm, torchvision or plain torch."""
        if "preprocessing" in metadata and "backbone" in metadata:
            size = metadata.get("image_size", "")
            self._adopt(
                metadata["backbone"],
                int(size) if size.isdecimal() else None,
                json_entry(metadata, "preprocessing"),
            )
        self._load(state_dict, metadata)

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the network's tensors, and metadata that says how to feed it and read its outputs."""
        return without_idle_taps(self.network.state_dict()), {
            "backbone": self.backbone.name,
            "image_size": str(self.backbone.image_size or "default"),
            "classes": json.dumps(self.classes),
            "preprocessing": json.dumps(vars(self.preprocessing)),
            "pixel_ranges": json.dumps(self.pixel_ranges),
            "trained_on": self.trained_on.astype(">i8").tobytes().hex(),
        }

    def _load(self, weights: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        with torch.inference_mode(False):
            taps = {
                name.rpartition(".")[2]: tensor
                for name, tensor in without_idle_taps(weights).items()
                if is_tap(name)
            }
            network, outputs = load_network(
                self.backbone, {k: v for k, v in weights.items() if not is_tap(k)}
            )
            self._take(network)
            if taps and self.network.load_state_dict(taps, strict=False).unexpected_keys:
                raise InputError(
                    "The weights have taps, and would be wrong without them. Set the model's taps to true."
                )
        names = class_names(self.backbone, outputs, metadata)
        self.classes = names or [f"output {index}" for index in range(outputs or 1)]
        self._named, self.trained_on = names is not None, trained_on(metadata)
        self.pixel_ranges = pixel_ranges(metadata)

    def _take(self, network: nn.Module) -> None:
        """Use a bare network, with taps if they are wanted."""
        heads = {name.rpartition(".")[0] for name in output_tensors(self.backbone)}
        suits = len(heads) == 1 and isinstance(network.get_submodule(min(heads)), nn.Linear)
        if self._taps and not suits:
            raise InputError(f"taps: {self.backbone.name} does not end in one linear layer. Leave taps out.")
        if self._taps or (self._taps is None and suits and not isinstance(self.backbone, OwnBackbone)):
            add_taps(network, min(heads))
        self.network = network.to(self.pixel_mean).train(self.training)

    def _adopt(self, name: str, image_size: int | None, geometry: Mapping[str, Any]) -> None:
        """Take the input size that saved weights were made for, unless the user chose one."""
        saved = find_backbone(name, image_size)
        if saved.architecture != self.backbone.architecture:
            raise InputError(
                f"The weights are those of {saved.name}, and do not fit {self.backbone.name}. Set the "
                f"model's backbone to {saved.name}."
            )
        size = saved.preprocessing.size
        if isinstance(saved, OwnBackbone) and self._image_size not in (None, size):
            raise InputError(
                f"The weights are for images of {size} pixels, and do not fit image_size {self._image_size}. "
                "Leave image_size out."
            )
        self._use(find_backbone(name, self._image_size or image_size))
        # Weights that do not say otherwise learnt from squares with no border.
        if not (geometry.get("height") or geometry.get("pad")):
            self.preprocessing = replace(self.preprocessing, height=None, resize_height=None, pad=False)

    def _use(self, backbone: Backbone) -> None:
        self.backbone, self.preprocessing = backbone, backbone.preprocessing
        like = getattr(self, "pixel_mean", torch.empty(0))
        for name, values in (("pixel_mean", self.preprocessing.mean), ("pixel_std", self.preprocessing.std)):
            with torch.inference_mode(False):
                self.register_buffer(name, torch.tensor(values).view(-1, 1, 1).to(like), persistent=False)
