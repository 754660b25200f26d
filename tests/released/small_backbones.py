"""Image backbones with a few units a layer, so that their checkpoints are small enough to commit."""

from contextlib import contextmanager
from unittest.mock import patch

from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from pstl_lightning.networks.cifarnet import CifarNet


class NarrowCifarNet(CifarNet):
    def __init__(self, num_classes=10, image_size=32):
        super().__init__(num_classes, image_size)
        self.conv1 = nn.Conv2d(3, 4, 5, padding=2)
        self.conv2 = nn.Conv2d(4, 4, 5, padding=2)
        self.hidden = nn.Linear(4 * (image_size // 4) ** 2, 12)
        self.head = nn.Linear(12, num_classes)


def narrow_resnet(_name, num_classes):
    sizes = {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8), "stem_width": 4}
    return ResNet(BasicBlock, num_classes=num_classes, stem_type="deep", **sizes)


@contextmanager
def small_backbones(home="networks.backbones.images"):
    """Let these stand in for ``cifarnet`` and ``timm/resnet18``. ``home`` has the table of our networks."""
    with (
        patch.dict(f"pstl_lightning.{home}.OWN_NETWORKS", cifarnet=NarrowCifarNet),
        patch("timm.create_model", narrow_resnet),
    ):
        yield
