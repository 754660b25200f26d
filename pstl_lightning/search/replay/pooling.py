"""Max-pooling for replays. On a CPU, torch's is slow unless the channels are many and last."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_PLAIN = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}


def max_pool2d(maps: Tensor, kernel_size: Any, stride: Any = None, **options: Any) -> Tensor:
    """Return what torch's does, to the bit. Square windows that tile the maps are compared as slices."""
    tiled = type(kernel_size) is int and kernel_size > 1 and stride in (None, kernel_size)
    if not (tiled and _PLAIN | options == _PLAIN and maps.is_cpu and maps.is_contiguous()):
        pooled: Tensor = F.max_pool2d(maps, kernel_size, stride, **options)
        return pooled
    last = maps.stride(-3) == 1
    for axis in (-2, -1):
        maps = reduce(torch.maximum, maps.unfold(axis, kernel_size, kernel_size).unbind(-1))
    # One channel is contiguous in both layouts, and the next convolution follows the one that it is given.
    return maps.movedim(-3, -1).clone(memory_format=torch.contiguous_format).movedim(-1, -3) if last else maps
