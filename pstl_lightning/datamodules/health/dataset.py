"""Subjects as a data set, with the input noise that regularises training and the search alike."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pstl_lightning.seeding import derive_seed


class SubjectDataset(Dataset[tuple[Tensor | str, ...]]):
    """Yield ``(inputs, outcomes)``, or ``(inputs, id)`` for new subjects, with a warning if any has one.

    Copy 0 has no noise. Any other depends on the seed and its number alone, not on the batch or the rank.
    """

    def __init__(
        self,
        inputs: Tensor,
        labels: Tensor | Sequence[str],
        noise: float = 0.0,
        seed: int = 0,
        warnings: Sequence[str] = (),
    ) -> None:
        self.clean, self.labels, self.noise, self.seed = inputs, labels, noise, seed
        self.inputs, self.warnings = inputs, warnings if any(warnings) else ()

    def set_epoch(self, epoch: int) -> None:
        """Choose the noisy copy."""
        self.inputs = self.clean
        if epoch and self.noise:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "input noise", epoch))
            self.inputs = self.clean + self.noise * torch.randn(self.clean.shape, generator=generator)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, index: int) -> tuple[Tensor | str, ...]:
        return self.inputs[index], self.labels[index], *self.warnings[index : index + 1]
