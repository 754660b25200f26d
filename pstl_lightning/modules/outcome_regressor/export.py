"""A methylation model as one network, from betas to outcomes, for ONNX and ``.pt2`` files."""

import json

import torch
from torch import Tensor, nn

from pstl_lightning.contracts import Exportable
from pstl_lightning.datamodules.health.encoders import Components
from pstl_lightning.datamodules.health.preparation import Preparation, Scales
from pstl_lightning.errors import InputError


def from_betas(regressor: nn.Module, preparation: Preparation) -> Exportable:
    """Return ``regressor`` behind its principal components, with the names of its CpGs and outcomes."""
    encoder = preparation.encoder
    scales = preparation.scales
    if not isinstance(encoder, Components):
        raise InputError(
            "A survey's answers are text, which an ONNX or .pt2 model cannot read. Export to .safetensors, "
            "and use predict."
        )
    metadata = {"cpgs": json.dumps(encoder.names), "outcomes": json.dumps(scales.names)}
    example = torch.tensor(encoder.mean) + torch.tensor(encoder.deviation) * torch.randn(2, len(encoder.mean))
    return Exportable(_FromBetas(regressor, encoder, scales), (example,), ["outcomes"], metadata)


class _FromBetas(nn.Module):
    def __init__(self, regressor: nn.Module, encoder: Components, scales: Scales) -> None:
        super().__init__()
        self.regressor = regressor
        self.gain = scales.input_gain
        self.mean, self.loadings, self.centre = (
            nn.Buffer(torch.tensor(values).float())
            for values in (encoder.mean, encoder.loadings, scales.input_mean)
        )

    def forward(self, betas: Tensor) -> Tensor:
        outcomes: Tensor = self.regressor(((betas - self.mean) @ self.loadings - self.centre) * self.gain)
        # Some runtimes' ReLU turns NaN into zero, which would hide a missing beta.
        return outcomes.masked_fill(betas.isnan().any(1, keepdim=True), torch.nan)
