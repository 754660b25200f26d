"""The small convolutional network of the thesis's image experiments."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CifarNet(nn.Module):
    """Two 5x5 convolutions of 32 and 64 filters, 256 hidden units and a linear head.

    Args:
        num_classes: Number of outputs.
        image_size: Height and width of the three-channel input.
    """

    def __init__(self, num_classes: int = 10, image_size: int = 32) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.hidden = nn.Linear(64 * (image_size // 4) ** 2, 256)
        self.head = nn.Linear(256, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        # Pooling is several times faster channels-last, and pooling first leaves ReLU a quarter of the work.
        maps = images.contiguous(memory_format=torch.channels_last)
        maps = F.relu(F.max_pool2d(self.conv1(maps), 2))
        maps = F.relu(F.max_pool2d(self.conv2(maps), 2))
        logits: Tensor = self.head(F.relu(self.hidden(maps.flatten(1))))
        return logits
