"""From a window's token embeddings to one embedding, in the ways of sentence-transformers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.errors import InputError


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp_min(1e-9)


def _at(tokens: Tensor, positions: Tensor) -> Tensor:
    return tokens.gather(1, positions[:, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _ranks(real: Tensor) -> Tensor:
    return torch.ones_like(real).cumsum(1) * real


POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, real: _at(tokens, real.argmax(1)),
    "max": lambda tokens, real: tokens.where(real > 0, tokens.amin(1, keepdim=True)).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, real: (tokens * real).sum(1) / real.sum(1).clamp_min(1e-9).sqrt(),
    "weightedmean": lambda tokens, real: _weighted_mean(tokens, _ranks(real)),
    "lasttoken": lambda tokens, real: _at(tokens, _ranks(real).argmax(1)),
}
"""Each takes (windows, length, channels) and a mask of (windows, length, 1)."""
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


class Normalize(nn.Module):
    """Give each embedding one length: that at which a channel is about 1, as a linear head needs to learn."""

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=1) * float(embeddings.shape[1] ** 0.5)


class Dense(nn.Module):
    """A linear layer and its activation, with the names that sentence-transformers gives their weights."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: str, residual: bool) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise InputError(
                f"backbone: its dense layer has the unknown activation {activation}. Choose another."
            )
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation = _ACTIVATIONS[activation]()
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        outputs: Tensor = self.activation(self.linear(embeddings))
        return outputs if self.residual is None else outputs + self.residual(embeddings)


class Pooler(nn.Module):
    """Pool tokens in each of the ``modes``, side by side, and run any dense layers on the result.

    Args:
        channels: The width of a token's embedding.
        modes: Keys of ``POOLINGS``.
        skipped: How many of a window's first tokens are left out.
        dense: The arguments of each ``Dense``.
        normalize: Whether all embeddings end up equally long.
    """

    def __init__(
        self,
        channels: int,
        modes: Sequence[str] = ("mean",),
        skipped: int = 0,
        dense: Sequence[Mapping[str, Any]] = (),
        normalize: bool = False,
    ) -> None:
        super().__init__()
        if unknown := set(modes) - POOLINGS.keys():
            raise InputError(f"backbone: it has the unknown pooling {min(unknown)}. Choose another.")
        self.modes = list(modes)
        self.skipped = skipped
        self.dense = nn.Sequential(*(Dense(**layer) for layer in dense))
        self.normalize = Normalize() if normalize else nn.Identity()
        self.width: int = dense[-1]["outputs"] if dense else channels * len(modes)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return (windows, width) for (windows, length, channels) and a mask of (windows, length)."""
        real = (mask * (mask.cumsum(1) > self.skipped))[..., None].float()
        pooled = torch.cat([POOLINGS[mode](tokens.float(), real) for mode in self.modes], 1)
        embeddings: Tensor = self.normalize(self.dense(pooled.to(tokens.dtype)))
        return embeddings
