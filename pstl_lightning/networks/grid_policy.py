"""The thesis's placement policy, Circuit Training's: it runs once per macro and scores every cell."""

from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTH = 8
_SEED_SIDE, _CHANNELS = 8, (32, 16, 8, 4, 2)
_WHOLE = slice(0, 128)


class GridPolicy(nn.Module):
    """An edge-based graph network and attention, under a value head and a deconvolving policy head."""

    def __init__(self) -> None:
        super().__init__()
        self.facts = nn.Linear(12, WIDTH)
        self.nodes = nn.Linear(8, WIDTH)
        self.edge_layers = nn.ModuleList(nn.Linear(2 * WIDTH + 1, WIDTH) for _ in range(3))
        self.query, self.key, self.message = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.value = nn.Sequential(
            nn.Linear(7 * WIDTH, 32), nn.ReLU(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 1)
        )
        self.hidden = nn.Linear(7 * WIDTH, _SEED_SIDE**2 * _CHANNELS[0])
        self.doublings = nn.ModuleList(
            nn.ConvTranspose2d(*channels, 3, stride=2, padding=1, output_padding=1)
            for channels in pairwise(_CHANNELS)
        )
        # A transposed convolution of stride 1 is an ordinary one with its kernel flipped.
        self.head = nn.Conv2d(_CHANNELS[-1], 1, 3, padding=1)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.xavier_normal_(parameter)

    def forward(
        self,
        facts: Tensor,
        nodes: Tensor,
        edges: Tensor,
        edge_weight: Tensor,
        current: Tensor,
        window: tuple[slice, ...] = (_WHOLE, _WHOLE),
    ) -> tuple[Tensor, Tensor]:
        """Return logits (states, rows, columns) for a ``window`` of the 128 x 128 cells, and values.

        ``nodes`` is (states, nodes, 8) and ``current`` (states,). The design's ``facts`` (12,), ``edges``
        (edges, 2) and ``edge_weight`` are the same for all states.
        """
        embedded = self.nodes(nodes).relu()
        first, second = edges.T
        degree = torch.bincount(edges.flatten(), minlength=nodes.shape[1]).clamp(min=1)[:, None]
        weight = edge_weight[None, :, None].expand(len(nodes), -1, -1).to(embedded.dtype)
        for layer in self.edge_layers:
            one, other = embedded.index_select(1, first), embedded.index_select(1, second)
            forth, back = torch.cat([one, other, weight], dim=2), torch.cat([other, one, weight], dim=2)
            edge = (layer(forth).relu() + layer(back).relu()) / 2
            summed = torch.zeros_like(embedded).index_add(1, first, edge).index_add(1, second, edge)
            embedded = embedded + summed / degree
        if not len(edges):
            edge = torch.zeros_like(embedded)
        own = embedded[torch.arange(len(nodes)), current]
        attention = (self.key(embedded) @ self.query(own)[:, :, None]).softmax(dim=1)
        state = torch.cat(
            [
                self.facts(facts).relu().expand(len(nodes), -1),
                *(edge.mean(dim=1), edge.var(dim=1, correction=0), edge.amax(dim=1), edge.amin(dim=1)),
                (attention * self.message(embedded)).sum(dim=1),
                own,
            ],
            dim=1,
        )
        value = self.value(state)[:, 0]
        return self._logits(state, window), value

    def _logits(self, state: Tensor, window: tuple[slice, ...]) -> Tensor:
        """Work out only the part of each layer that reaches the window, which for a small grid is little."""
        needs = [[(max(side.start - 1, 0), side.stop + 1) for side in window]]
        for _ in self.doublings:
            needs.insert(0, [(low // 2, high // 2 + 1) for low, high in needs[0]])
        maps = self.hidden(state).relu().view(-1, _CHANNELS[0], _SEED_SIDE, _SEED_SIDE)
        top = left = 0
        for layer, ((r0, r1), (c0, c1)) in zip(self.doublings, needs, strict=False):
            maps = layer(maps[:, :, r0 - top : r1 - top, c0 - left : c1 - left]).relu()
            top, left = 2 * r0, 2 * c0
        rows, columns = window
        logits: Tensor = self.head(maps)[:, 0]
        return logits[:, rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
