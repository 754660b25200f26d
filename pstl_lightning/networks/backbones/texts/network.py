"""A Hugging Face model, its pooling and a linear head."""

import torch
from torch import Tensor, nn

from pstl_lightning.networks.backbones.texts.pooling import Pooler
from pstl_lightning.networks.backbones.texts.windows import Framing
from pstl_lightning.networks.taps.windows import Windows

HEAD = "head"


class TextNetwork(nn.Module):
    """Embed each window, average a text's windows by their lengths, and give the result to the head.

    Args:
        encoder: The Hugging Face model.
        pooler: What makes a window's embedding.
        outputs: The head's.
        framing: How texts are cut.
        compares: Whether each sample is a pair whose texts are embedded apart. The head then reads their
            sum, their difference, its size and their product, much as in Reimers and Gurevych (2019).
        has_types: Whether the encoder is told which text of a pair each token belongs to.
    """

    def __init__(
        self,
        encoder: nn.Module,
        pooler: Pooler,
        outputs: int,
        framing: Framing,
        compares: bool,
        has_types: bool,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.pooler = pooler
        self.head = nn.Linear(pooler.width * (4 if compares else 1), outputs)
        self.framing = framing
        self.compares = compares
        self.has_types = has_types

    def read(self, ids: Tensor, real: Tensor, types: Tensor | None) -> Tensor:
        """Return (samples, outputs) for (samples, any length) token ids, their mask and a pair's types."""
        lengths = real.sum(1)
        starts = torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
        if self.compares and types is not None:
            second = (real * types).sum(1)
            starts = torch.stack([starts, starts + lengths - second], 1).flatten()
            lengths = torch.stack([lengths - second, second], 1).flatten()
        sources, mask, of_texts = self.framing.cut(starts, lengths)
        of_samples = of_texts.in_pairs() if self.compares else of_texts
        window_types = types.flatten()[sources] if self.has_types and types is not None else None
        outputs: Tensor = self(ids.flatten()[sources], mask.long(), window_types, of_samples, of_texts)
        return outputs

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None,
        of_samples: Windows,
        of_texts: Windows,
    ) -> Tensor:
        """Take (windows, length) tokens. Taps pool by the first ``Windows`` among the arguments."""
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types).last_hidden_state
        embeddings = of_texts.pool(self.pooler(states, attention_mask))
        if self.compares:
            first, second = embeddings.unflatten(0, (-1, 2)).unbind(1)
            embeddings = torch.cat(
                [first + second, first - second, (first - second).abs(), first * second], 1
            )
        outputs: Tensor = self.head(embeddings)
        return outputs
