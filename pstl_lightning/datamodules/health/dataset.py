"""Subjects as a data set, with the input noise that regularises training and the search alike."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from pstl_lightning.seeding import derive_seed


class SubjectDataset(Dataset[tuple[Tensor | str, ...]]):
    """Yield ``(inputs, outcomes)``, or ``(inputs, id)`` for new subjects, with a warning if any has one.

    Augmentation 0 has no noise. Any other depends on the seed and its number alone, not on the batch or
    the rank.

    Args:
        inputs: (subjects, features).
        sample_ids: What ``predict`` calls each subject.
        outcomes: (subjects, outcomes), or None for new subjects.
        sample_groups: A number per subject, which those of one ``group`` and near-identical profiles share.
        noise: The deviation of the noise.
        seed: Decides the noise.
        warnings: What is amiss with each new subject, or an empty text.
    """

    def __init__(
        self,
        inputs: Tensor,
        sample_ids: Sequence[str],
        outcomes: Tensor | None = None,
        sample_groups: Sequence[int] | None = None,
        noise: float = 0.0,
        seed: int = 0,
        warnings: Sequence[str] = (),
    ) -> None:
        self.clean = inputs
        self.inputs = inputs
        self.sample_ids = sample_ids
        self.outcomes = outcomes
        self.sample_groups = sample_groups
        self.noise = noise
        self.seed = seed
        self.warnings = warnings if any(warnings) else ()

    def set_epoch(self, epoch: int) -> None:
        """Choose the augmentation."""
        self.inputs = self.clean
        if epoch and self.noise:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, "input noise", epoch))
            self.inputs = self.clean + self.noise * torch.randn(self.clean.shape, generator=generator)

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, index: int) -> tuple[Tensor | str, ...]:
        if self.outcomes is not None:
            return self.inputs[index], self.outcomes[index]
        return self.inputs[index], self.sample_ids[index], *self.warnings[index : index + 1]
