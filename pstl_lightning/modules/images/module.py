"""The supervised module for images: a backbone, its preprocessing, and its weights in and out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.contracts import Exportable
from pstl_lightning.datamodules.images.datamodule import ImageDataModule
from pstl_lightning.datamodules.images.pixels import Ranges
from pstl_lightning.errors import InputError
from pstl_lightning.modules.images.weights import (
    class_names,
    load_network,
    pixel_ranges,
)
from pstl_lightning.modules.supervised.metadata import json_entry
from pstl_lightning.modules.supervised.module import SAVED, SupervisedModule
from pstl_lightning.modules.supervised.schedule import BATCH_NORM_RATES, LAYER_NORM_RATES
from pstl_lightning.networks.backbones.images import Backbone, OwnBackbone, find_backbone
from pstl_lightning.networks.heads import has_batch_norm, output_tensors
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.networks.taps import add_taps, is_tap, without_idle_taps
from pstl_lightning.seeding import seeded
from pstl_lightning.tasks.goals import Goal

_IMAGES = "image_network"


class ImageModule(SupervisedModule):
    """An image backbone for any task. ``ImageClassifier`` describes the options.

    ``pixel_ranges``, the black and white of each depth of image, travels with the weights.
    """

    batch_kind = "images"
    id_column = "file"
    preprocessing: Preprocessing
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        goal: Goal,
        backbone: str,
        pretrained: bool | None,
        image_size: int | None,
        learning_rates: list[float] | None,
        learning_rate: float | None,
        transfer: str,
        taps: bool | None,
    ) -> None:
        found = find_backbone(backbone, image_size)
        super().__init__(goal, _pretrained_rates(found, pretrained), learning_rates, learning_rate)
        if transfer not in ("all", "convolutions"):
            raise InputError(f"transfer: choose all or convolutions, not {transfer!r}.")
        self.transfer = transfer
        self.pixel_ranges: Ranges = {}
        self._taps = taps
        self._image_size = image_size
        self._use_backbone(found)

    @property
    def head_names(self) -> Sequence[str]:
        return output_tensors(self.backbone)

    def forward(self, images: Tensor) -> Tensor:
        """Return (images, outputs) for (images, 1 or 3 channels, height, width) in 0..1."""
        if not self.task.names:
            raise InputError("The network is not built yet. Pass classes=, or call adapt_to(datamodule).")
        if images.shape[-2:] != self.preprocessing.shape:
            images = F.interpolate(images, self.preprocessing.shape, mode="bilinear", antialias=True)
        images = (images - self.pixel_mean) / self.pixel_std
        if not isinstance(self.backbone, OwnBackbone):
            images = images.contiguous(memory_format=torch.channels_last)  # A fifth faster on a CPU.
        outputs: Tensor = self.task(self.network(images))
        return outputs

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Give the network this data's classes, and the data this network's image size."""
        if isinstance(datamodule, ImageDataModule):
            datamodule.serve(self)
            self.pixel_ranges = datamodule.training_ranges
        super().adapt_to(datamodule)

    def setup(self, stage: str) -> None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit" and isinstance(datamodule, ImageDataModule):
            self.pixel_ranges = datamodule.training_ranges
        super().setup(stage)

    def begin_stage(self, stage: str, method: str) -> None:
        super().begin_stage(stage, method)
        if self.transfer == "convolutions" and stage != "source" and method != "scratch":
            self._freeze_convolutions(draw_the_rest=method == "finetune")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_IMAGES] = {
            "backbone": self.backbone.name,
            "image_size": self.backbone.image_size,
            "preprocessing": dict(vars(self.preprocessing)),
            "pixel_ranges": dict(self.pixel_ranges),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _IMAGES not in checkpoint:
            raise InputError(
                f"This is no checkpoint of an {type(self).__name__}. Give it as source_weights, or pass its "
                "state_dict to import_weights."
            )
        saved = checkpoint[_IMAGES]
        before = self.backbone, len(self.task.names)
        # Up to 0.2.0, this entry held the classes and the hashes too.
        super().on_load_checkpoint({SAVED: {"task": "multiclass", **saved}} | checkpoint)
        self._adopt_geometry(saved["backbone"], saved["image_size"], saved.get("preprocessing", {}))
        # A network that fits stays, because a resumed stage has already frozen parts of it.
        if (self.backbone, len(self.task.names)) != before:
            with seeded("network"):
                self._use_network(self.backbone.checked_build(len(self.task.names), drawn=False))
        self.pixel_ranges = saved.get("pixel_ranges", {})

    def import_weights(self, state_dict: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """Take the weights of a file from ``export_weights``, timm, torchvision or plain torch."""
        if "preprocessing" in metadata and "backbone" in metadata:
            size = metadata.get("image_size", "")
            geometry = json_entry(metadata, "preprocessing")
            self._adopt_geometry(metadata["backbone"], int(size) if size.isdecimal() else None, geometry)
        self._load(state_dict, metadata)
        self._import_metadata(metadata)
        self.pixel_ranges = pixel_ranges(metadata)

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the network's tensors, and metadata that says how to feed it and read its outputs."""
        return without_idle_taps(self.network.state_dict()), self._input_metadata() | self._weights_metadata()

    def export_model(self) -> Exportable:
        """Return the network from images in 0..1 to logits or numbers. It normalises the images itself."""
        left_to_do = vars(self.preprocessing) | {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
        metadata = self._input_metadata() | self.task.metadata() | {"preprocessing": json.dumps(left_to_do)}
        example = torch.rand(2, 3, *self.preprocessing.shape)
        return Exportable(self, (example,), [self.task.output_name], metadata)

    def _input_metadata(self) -> dict[str, str]:
        return {
            "backbone": self.backbone.name,
            "image_size": str(self.backbone.image_size or "default"),
            "preprocessing": json.dumps(vars(self.preprocessing)),
            "pixel_ranges": json.dumps(self.pixel_ranges),
        }

    def _build(self, outputs: int) -> None:
        self._use_network(self.backbone.checked_build(outputs))

    def _load_published(self) -> None:
        self._load(self.backbone.published_weights(), {})

    def _freeze_convolutions(self, draw_the_rest: bool) -> None:
        self.network.requires_grad_(False)
        with seeded("dense layers"):
            for layer in self.network.modules():
                if isinstance(layer, nn.Linear):
                    layer.requires_grad_(True)
                    if draw_the_rest:
                        layer.reset_parameters()

    def _load(self, weights: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        bare = {name: tensor for name, tensor in weights.items() if not is_tap(name)}
        moved = without_idle_taps(weights)
        taps = {name.rpartition(".")[2]: tensor for name, tensor in moved.items() if is_tap(name)}
        with torch.inference_mode(False):
            network, outputs = load_network(self.backbone, bare)
            self._use_network(network)
            if taps and self.network.load_state_dict(taps, strict=False).unexpected_keys:
                raise InputError(
                    "The weights have taps, and would be wrong without them. Set the model's taps to true."
                )
        if names := class_names(self.backbone, outputs, metadata):
            self._name_outputs(names)
        else:
            self._name_outputs([f"output {index}" for index in range(outputs or 1)], made_up=True)

    def _use_network(self, network: nn.Module) -> None:
        """Take a bare network, and add taps if they are wanted."""
        head, *others = {name.rpartition(".")[0] for name in self.head_names}
        can_tap = not others and isinstance(network.get_submodule(head), nn.Linear)
        if self._taps and not can_tap:
            raise InputError(f"taps: {self.backbone.name} does not end in one linear layer. Leave taps out.")
        by_default = can_tap and not isinstance(self.backbone, OwnBackbone)
        if self._taps or (self._taps is None and by_default):
            add_taps(network, head)
        self.network = network.to(self.pixel_mean).train(self.training)

    def _use_backbone(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.preprocessing = backbone.preprocessing
        like = getattr(self, "pixel_mean", torch.empty(0))
        for name, values in (("pixel_mean", self.preprocessing.mean), ("pixel_std", self.preprocessing.std)):
            with torch.inference_mode(False):
                self.register_buffer(name, torch.tensor(values).view(-1, 1, 1).to(like), persistent=False)

    def _adopt_geometry(self, name: str, image_size: int | None, geometry: Mapping[str, Any]) -> None:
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
        self._use_backbone(find_backbone(name, self._image_size or image_size))
        # Weights that do not say otherwise learnt from squares with no border.
        if not (geometry.get("height") or geometry.get("pad")):
            self.preprocessing = replace(self.preprocessing, height=None, resize_height=None, pad=False)


def _pretrained_rates(backbone: Backbone, pretrained: bool | None) -> Sequence[float] | None:
    """Return the rates that suit the backbone's published weights, or None if it starts without any."""
    published = not isinstance(backbone, OwnBackbone)
    if pretrained and not published:
        raise InputError(
            f"pretrained: {backbone.name} has no published weights. Give source or source_weights."
        )
    if not (published if pretrained is None else pretrained):
        return None
    return BATCH_NORM_RATES if has_batch_norm(backbone) else LAYER_NORM_RATES
