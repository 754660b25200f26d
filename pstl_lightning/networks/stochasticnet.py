"""StochasticNet (Shafiee, Siva and Wong): a LeNet whose connections are drawn at random."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def gaussian_mask(units: int, channels: int, field: int, connectivity: float) -> Tensor:
    """Return a (units, channels, field, field) mask of ones and zeros, from torch's global generator.

    Each unit draws connections from a Gaussian centred on its receptive field, with a third of the field's
    size as deviation, until it has the share ``connectivity`` of all possible ones.
    """
    offsets = torch.arange(field) - (field - 1) / 2
    bell = torch.exp(-0.5 * (offsets / (field / 3)) ** 2)
    odds = torch.outer(bell, bell).flatten().repeat(units, channels)
    drawn = torch.multinomial(odds, round(connectivity * odds.shape[1]))
    return torch.zeros_like(odds).scatter_(1, drawn, 1.0).view(units, channels, field, field)


class SparseConv2d(nn.Conv2d):
    """A size-preserving convolution that has only the connections in ``weight_mask``."""

    weight_mask: Tensor

    def __init__(self, channels: int, filters: int, field: int, connectivity: float) -> None:
        super().__init__(channels, filters, field, padding=field // 2)
        self.register_buffer("weight_mask", gaussian_mask(filters, channels, field, connectivity))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _clear_absent(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, self.weight * self.weight_mask, self.bias, padding=self.padding)


class SparseLinear(nn.Linear):
    """A layer on flattened feature maps, whose receptive field is the whole map."""

    weight_mask: Tensor

    def __init__(self, channels: int, units: int, field: int, connectivity: float) -> None:
        super().__init__(channels * field * field, units)
        self.register_buffer("weight_mask", gaussian_mask(units, channels, field, connectivity).flatten(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _clear_absent(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight * self.weight_mask, self.bias)


def _clear_absent(layer: SparseConv2d | SparseLinear) -> None:
    # torch's constructors reset the parameters before the mask exists.
    if hasattr(layer, "weight_mask"):
        with torch.no_grad():
            layer.weight.mul_(layer.weight_mask)


class StochasticNet(nn.Module):
    """Three sparse 5x5 convolutions of 32, 32 and 64 filters, 64 sparse hidden units and a dense head.

    The masks are buffers, so they travel with the weights. An absent connection's weight is stored as zero
    and gets no gradient, so the weights also work in dense layers.

    Args:
        num_classes: Number of outputs.
        image_size: Height and width of the three-channel input.
        connectivity: Share of the possible connections that each sparse layer has.
    """

    def __init__(self, num_classes: int = 10, image_size: int = 32, connectivity: float = 0.75) -> None:
        super().__init__()
        self.conv1 = SparseConv2d(3, 32, 5, connectivity)
        self.conv2 = SparseConv2d(32, 32, 5, connectivity)
        self.conv3 = SparseConv2d(32, 64, 5, connectivity)
        self.hidden = SparseLinear(64, 64, image_size // 8, connectivity)
        self.head = nn.Linear(64, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        maps = images.contiguous(memory_format=torch.channels_last)
        for convolution in (self.conv1, self.conv2, self.conv3):
            maps = F.relu(F.max_pool2d(convolution(maps), 2))
        logits: Tensor = self.head(F.relu(self.hidden(maps.flatten(1))))
        return logits

    def connectivity(self) -> float:
        """Return the measured share of non-zero weights in the sparse layers."""
        weights = [layer.weight for layer in (self.conv1, self.conv2, self.conv3, self.hidden)]
        return sum(int(w.count_nonzero()) for w in weights) / sum(w.numel() for w in weights)
