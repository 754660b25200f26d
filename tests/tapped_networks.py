"""Tiny random networks for tests of taps, their inputs, and a way to give the taps weights."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from pstl_lightning.networks.taps import taps_of

TINY = {"vocab_size": 30, "num_labels": 3, "pad_token_id": 0}


class Encoder(nn.Module):
    """torch's own encoder, with its fused and nested fast paths."""

    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.embedding = batch_first, nn.Embedding(30, 16, padding_idx=0)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), 2
        )
        self.head = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        flip = (lambda tokens: tokens) if self.batch_first else (lambda tokens: tokens.transpose(0, 1))
        tokens = self.encoder(flip(self.embedding(input_ids)), src_key_padding_mask=attention_mask == 0)
        return self.head(flip(tokens)[:, 0])


def transformer(kind, auto=transformers.AutoModelForSequenceClassification, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes | TINY | options))


def bert(**options):
    return transformer("bert", **options)


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))


TEXT = {
    "bert": bert,
    "gpt2": lambda: transformers.GPT2ForSequenceClassification(
        transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **TINY)
    ),
    "batch first": lambda: Encoder(True),
    "sequence first": lambda: Encoder(False),
}


def padded(samples, width=None, left=False, name="input_ids"):
    """Return a batch of sequences and its mask, as a tokenizer would."""
    width = width or max(map(len, samples))

    def pad(values):
        return F.pad(values, (width - len(values), 0) if left else (0, width - len(values)))

    masks = [pad(torch.ones(len(sample), dtype=torch.long)) for sample in samples]
    return {name: torch.stack(list(map(pad, samples))), "attention_mask": torch.stack(masks)}


def texts(*lengths):
    """Each ends in token 2, which some models take for the end of the text."""
    random = torch.Generator().manual_seed(sum(lengths))
    return [
        F.pad(torch.randint(3, 30, (length - 1,), generator=random), (0, 1), value=2) for length in lengths
    ]


@torch.no_grad()
def logits(network, *args, **kwargs):
    outputs = network.eval()(*args, **kwargs)
    return getattr(outputs, "logits", outputs)


def read(network, *args, per_position=False, **kwargs):
    with taps_of(network).reading(per_position) as reading:
        logits(network, *args, **kwargs)
    return reading


def move_taps(network, *args, per_position=False, **kwargs):
    """Give random weights to every site that is read, as a search would. Return the reading."""
    taps, reading = taps_of(network), read(network, *args, per_position=per_position, **kwargs)
    taps.make_room(reading.features, per_position)
    for site, found in reading.features.items():
        spread = 0.3 / float(found.square().sum(1).mean().sqrt().clamp_min(1e-3))
        taps.weight_at(network.tap_weight.data, site)[:, : found.shape[1]].normal_(std=spread)
    taps.refresh()
    return reading
