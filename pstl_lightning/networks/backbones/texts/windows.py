"""Cut texts into windows that an encoder can read, with tensor operations that an export can hold."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pstl_lightning.networks.taps.windows import Windows


class Cut(NamedTuple):
    """Where the windows' tokens lie among the flattened tokens of a batch."""

    sources: Tensor
    """(windows, length)"""
    mask: Tensor
    """(windows, length): true for the real tokens."""
    windows: Windows


@dataclass(frozen=True)
class Framing:
    """How long a window is, and how many of a text's first and last tokens each of its windows repeats.

    Those are the special tokens and the prefix.
    """

    window: int
    leading: int
    trailing: int

    def cut(self, starts: Tensor, lengths: Tensor) -> Cut:
        """Cut the texts that have these (texts,) places among a batch's flattened tokens.

        A text that fits is one window, as it is. A text's windows do not depend on the other texts.
        """
        repeated = self.leading + self.trailing
        step = self.window - repeated
        counts = ((lengths - repeated + step - 1) // step).clamp_min(1)
        numbers = _up_to(counts.max())
        exists = numbers < counts[:, None]  # (texts, most windows)
        sizes = (lengths[:, None] - step * numbers).clamp_max(self.window) * exists
        places = exists.flatten().long().cumsum(0).view_as(exists) - 1
        windows = Windows(places, sizes / sizes.sum(1, keepdim=True))

        text, number = exists.nonzero().unbind(1)
        torch._check(text.shape[0] > 0)
        size = sizes[text, number][:, None]
        positions = _up_to(size.max())
        sources = positions + step * number[:, None] * (positions >= self.leading)
        from_the_end = lengths[text, None] - (size - positions)
        sources = torch.where(positions < size - self.trailing, sources, from_the_end)
        mask = positions < size
        return Cut(starts[text, None] + sources * mask, mask, windows)


def _up_to(end: Tensor) -> Tensor:
    """Count to at least 2. An export must know that, since models treat a length of 1 apart."""
    count = end.clamp_min(2).item()
    torch._check(count > 1)
    return torch.arange(count, device=end.device)
