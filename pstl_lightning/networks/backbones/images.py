"""Image networks by name: this package's own, timm's and torchvision's."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision import models

from pstl_lightning.downloads import retrying
from pstl_lightning.errors import InputError, cause_of, enough_memory
from pstl_lightning.networks.cifarnet import CifarNet
from pstl_lightning.networks.preprocessing import Preprocessing
from pstl_lightning.networks.stochasticnet import StochasticNet

OWN_NETWORKS = {"cifarnet": CifarNet, "stochasticnet": StochasticNet}
IMAGE_SIZES = range(8, 1025)
IMAGENET_SENSES = {
    "animal": "admiral boxer cairn Cardigan chow cricket kite monarch Newfoundland ram ringlet sorrel tick",
    "computer": "mouse notebook",
    "container": "chest pitcher pot",
    "display": "monitor screen",
    "furniture": "file",
    "instrument": "drum organ upright",
    "machine": "crane iron slot washer",
    "object": "bonnet bow brass mask mortar nail nipple pick rule safe scale stage switch torch vault wing",
    "plant": "ear hip",
    "tool": "plane",
    "vehicle": "amphibian liner pirate racer tank",
}
"""ImageNet's names that others use for other things: its plane is a carpenter's, and its kite a bird."""


class _Undrawn(TorchFunctionMode):
    """Fills with zeros what would be drawn at random, which takes most of the time of building a network."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            tensor.detach().zero_()
            return tensor
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Backbone(ABC):
    """An architecture at one input size; ``image_size`` is None for the architecture's own."""

    name: str
    image_size: int | None

    @abstractmethod
    def build(self, num_classes: int) -> nn.Module:
        """Return the network with random weights. Nothing is downloaded."""

    @abstractmethod
    def _own_preprocessing(self) -> Preprocessing: ...

    def _download(self) -> nn.Module:
        raise NotImplementedError

    @property
    def architecture(self) -> str:
        """The name without its library or weights tag."""
        return self.name.rpartition("/")[2].partition(".")[0]

    @property
    def preprocessing(self) -> Preprocessing:
        own = self._own_preprocessing()
        if self.image_size is None:
            return own
        return replace(own, size=self.image_size, resize=self.image_size, height=None, resize_height=None)

    def published_weights(self) -> dict[str, Tensor]:
        """Return the library's pretrained weights, from its cache or its hub."""
        try:
            with enough_memory(self.name):
                return dict(self._download().state_dict())
        except InputError:
            raise
        except Exception as error:  # Each hub client has error types of its own.
            raise InputError(
                f"backbone: cannot get the weights of {self.name} ({cause_of(error)}). Check the "
                "connection, give a weights file as source_weights, or set pretrained to false."
            ) from error

    def checked_build(self, num_classes: int, drawn: bool = True) -> nn.Module:
        """Build the network, and refuse an ``image_size`` that it cannot read.

        Without ``drawn`` its random weights are zeros, for a caller that loads others.
        """
        with nullcontext() if drawn else _Undrawn():
            return self.build(num_classes) if self.image_size is None else self._sized(num_classes)

    def _sized(self, num_classes: int) -> nn.Module:
        assert self.image_size is not None
        try:
            with enough_memory(self.name), torch.no_grad():
                network = self.build(num_classes).eval()
                network(torch.zeros(1, 3, self.image_size, self.image_size))
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"image_size: {self.name} cannot read {self.image_size} pixels ({cause_of(error)}). "
                "Leave image_size out to use the network's own."
            ) from error
        return network.train()


class OwnBackbone(Backbone):
    def build(self, num_classes: int) -> nn.Module:
        network: nn.Module = OWN_NETWORKS[self.name](num_classes, self.preprocessing.size)
        return network

    def _own_preprocessing(self) -> Preprocessing:
        return Preprocessing()


class TimmBackbone(Backbone):
    def build(self, num_classes: int) -> nn.Module:
        return self._create(num_classes=num_classes)

    def _download(self) -> nn.Module:
        with _Undrawn():  # timm loads strictly, so no zero is left.
            return self._create(pretrained=True)

    def _create(self, **options: Any) -> nn.Module:
        import timm

        if self.image_size is not None and self._config().fixed_input_size:
            options["img_size"] = self.image_size
        return timm.create_model(self.name.removeprefix("timm/"), **options)

    def _config(self) -> Any:
        import timm

        return timm.get_pretrained_cfg(self.name.removeprefix("timm/")) or timm.models.PretrainedCfg()

    def _own_preprocessing(self) -> Preprocessing:
        config = self._config()
        _, height, size = config.input_size
        return Preprocessing(
            size=size,
            resize=int(size / config.crop_pct),
            keep_aspect=config.crop_mode != "squash",
            interpolation=config.interpolation,
            mean=tuple(config.mean),
            std=tuple(config.std),
            height=None if height == size else height,
            resize_height=None if height == size else int(height / config.crop_pct),
            pad=config.crop_mode == "border",
        )


class TorchvisionBackbone(Backbone):
    def build(self, num_classes: int) -> nn.Module:
        # These two would return a tuple in training, and their published weights expect transform_input.
        inception = {"aux_logits": False, "transform_input": True, "init_weights": False}
        options = inception if self.architecture in ("googlenet", "inception_v3") else {}
        network: nn.Module = models.get_model(self.architecture, num_classes=num_classes, **options)
        return network

    def _download(self) -> nn.Module:
        network: nn.Module = retrying(self.name)(models.get_model, self.architecture, weights="DEFAULT")
        return network

    def _own_preprocessing(self) -> Preprocessing:
        own = models.get_model_weights(self.architecture).DEFAULT.transforms()
        return Preprocessing(
            size=own.crop_size[0],
            resize=own.resize_size[0],
            keep_aspect=True,
            interpolation=own.interpolation.value,
            mean=tuple(own.mean),
            std=tuple(own.std),
        )


@cache
def find_backbone(name: str, image_size: int | None = None) -> Backbone:
    """Look up ``cifarnet``, ``stochasticnet``, ``timm/NAME``, ``torchvision/NAME`` or a bare library name."""
    if image_size is not None and image_size not in IMAGE_SIZES:
        raise InputError(
            f"image_size: choose {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]} pixels, not {image_size}."
        )
    if name.lower() in OWN_NETWORKS:
        return OwnBackbone(name.lower(), image_size)
    library, _, model = name.removeprefix("hf-hub:").removeprefix("hf_hub:").rpartition("/")
    if library in ("", "torchvision") and model in models.list_models(module=models):
        return TorchvisionBackbone(f"torchvision/{model}", image_size)
    if library in ("", "timm") and _timm_knows(model):
        return TimmBackbone(f"timm/{model}", image_size)
    raise InputError(
        f"backbone: there is no network {name!r}. Use cifarnet, stochasticnet, timm/NAME "
        "(such as timm/resnet18.a1_in1k) or torchvision/NAME (such as torchvision/resnet18)."
    )


def imagenet_classes() -> list[str]:
    """Return the names of ImageNet's 1,000 classes, in the order of published heads: ``plane (tool)``."""
    senses = {name: f"{name} ({kind})" for kind, names in IMAGENET_SENSES.items() for name in names.split()}
    return [senses.get(name, name) for name in models.ResNet18_Weights.IMAGENET1K_V1.meta["categories"]]


def _timm_knows(model: str) -> bool:
    import timm

    try:
        timm.get_pretrained_cfg(model)
    except RuntimeError:  # An unknown weights tag.
        return False
    return timm.is_model(model)
