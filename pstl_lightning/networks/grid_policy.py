"""The thesis's placement policy, Circuit Training's: it runs once per macro and scores every cell."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.networks.sparse import SparseMatrix

WIDTH = 8
_SEED_SIDE, _CHANNELS = 8, (32, 16, 8, 4, 2)
_WHOLE = slice(0, 128)
_CACHED_EDGES = 160_000
"""A CPU takes as many states at a time as have this many edges, which then stay in its cache."""


class EdgeGraph:
    """A design's ``edges`` (edges, 2) and their ``weight``, as the matrices that carry values along them."""

    def __init__(self, nodes: int, edges: Tensor, weight: Tensor) -> None:
        self.edges = count = len(edges)
        ends, halves = edges.T.flatten(), torch.arange(2 * count, device=edges.device)
        ones, whole = weight.new_ones(2 * count), halves % max(count, 1)
        # An edge has a half for each direction, which adds up a term of each end and one of its weight.
        # That last term has a copy per node, since a GPU would add up one long column slowly.
        terms = torch.cat([ends, nodes + ends.roll(count), 2 * nodes + halves % nodes])
        factors = torch.cat([ones, ones, weight, weight])
        self.to_edges = SparseMatrix(halves.repeat(3), terms, factors, (2 * count, 3 * nodes))
        self.join = SparseMatrix(whole, halves, ones / 2, (count, 2 * count))
        self.to_nodes = SparseMatrix(ends, whole, ones / torch.bincount(ends)[ends], (nodes, count))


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
        graph: EdgeGraph,
        nodes: Tensor,
        current: Tensor,
        window: tuple[slice, ...] = (_WHOLE, _WHOLE),
    ) -> tuple[Tensor, Tensor]:
        """Return logits (states, rows, columns) for a ``window`` of the 128 x 128 cells, and values.

        ``nodes`` is (states, nodes, 8) and ``current`` (states,). The design's ``facts`` (12,) and ``graph``
        are the same for all states.
        """
        count = max(_CACHED_EDGES // max(graph.edges, 1), 1) if nodes.is_cpu else len(nodes)
        parts = [
            self._read(graph, *part) for part in zip(nodes.split(count), current.split(count), strict=True)
        ]
        state = torch.cat([self.facts(facts).relu().expand(len(nodes), -1), torch.cat(parts)], dim=1)
        value = self.value(state)[:, 0]
        return self._logits(state, window), value

    def _read(self, graph: EdgeGraph, nodes: Tensor, current: Tensor) -> Tensor:
        """An edge layer is linear in each end, so it is applied to the nodes, which are far fewer."""
        embedded = self.nodes(nodes.transpose(0, 1)).relu()  # (nodes, states, WIDTH)
        for layer in self.edge_layers:
            weights, bias = layer.parameters()
            one, other, weight = weights.split(WIDTH, dim=1)
            terms = F.linear(embedded, one, bias), F.linear(embedded, other)
            halves = (graph.to_edges @ torch.cat([*terms, weight.T.expand_as(embedded)])).relu()
            edge = graph.join @ halves
            embedded = embedded + graph.to_nodes @ edge
        edge = edge.flatten(1) if graph.edges else torch.zeros_like(embedded).flatten(1)
        mean = edge.mean(dim=0)
        spread = mean, (edge - mean).square().mean(dim=0), edge.amax(dim=0), edge.amin(dim=0)
        own = embedded[current, torch.arange(len(nodes))]
        attention = (self.key(embedded) * self.query(own)).sum(dim=2, keepdim=True).softmax(dim=0)
        heard = (attention * self.message(embedded)).sum(dim=0)
        return torch.cat([*(values.view(-1, WIDTH) for values in spread), heard, own], dim=1)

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
