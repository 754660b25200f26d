"""Light affine augmentation of whole batches, decided by numbers that the caller draws."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

DRAWS = 7
ROTATION = math.radians(12)
SHEAR = 0.15
LOG_SCALE = 0.15
SHIFT = 0.08


@dataclass(frozen=True)
class Augmentation:
    """Rotate, shear, scale each axis and shift by up to ``strength`` times the limits above; maybe mirror."""

    strength: float
    flip: bool

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Warp float ``images`` by ``draws``, which are uniform in -1..1: (images, DRAWS)."""
        angle, shear, width, height, right, down = (self.strength * draws[:, :6].T)[..., None, None]
        cos, sin = torch.cos(ROTATION * angle), torch.sin(ROTATION * angle)
        rows, columns = ((2 * torch.arange(side) + 1) / side - 1 for side in images.shape[-2:])
        # In halves of the width on both axes, so that a turn does not shear an oblong image.
        aspect = images.shape[-2] / images.shape[-1]
        y = aspect * rows[:, None] * torch.exp(LOG_SCALE * height)
        x = columns * torch.exp(LOG_SCALE * width) + SHEAR * shear * y
        if self.flip:
            x = torch.where(draws[:, 6, None, None] < 0, -x, x)
        x, y = cos * x - sin * y, (sin * x + cos * y) / aspect
        grid = torch.stack([x + 2 * SHIFT * right, y + 2 * SHIFT * down], -1)
        # What comes into view takes the border's median colour: the paper, whether that is black or white.
        border = torch.cat([images[..., 0], images[..., -1], images[..., 0, :], images[..., -1, :]], -1)
        paper = border.median(-1).values[..., None, None]
        return (F.grid_sample(images - paper, grid, align_corners=False) + paper).clamp_(0, 1)
