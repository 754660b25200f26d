"""CifarNet with a few units a layer, so that its checkpoints are small enough to commit."""

from torch import nn

from pstl_lightning.networks.cifarnet import CifarNet


class NarrowCifarNet(CifarNet):
    def __init__(self, num_classes=10, image_size=32):
        super().__init__(num_classes, image_size)
        self.conv1 = nn.Conv2d(3, 4, 5, padding=2)
        self.conv2 = nn.Conv2d(4, 4, 5, padding=2)
        self.hidden = nn.Linear(4 * (image_size // 4) ** 2, 12)
        self.head = nn.Linear(12, num_classes)
