"""The default placement policy: a graph network that runs once an episode."""

from torch import Tensor, cat, nn, zeros_like


class MapPolicy(nn.Module):
    """Give each macro its ``controls``, and estimate the episode's reward. Untrained, all controls are 0."""

    def __init__(self, features: int, controls: int, width: int = 16, rounds: int = 2) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.rounds = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(rounds))
        self.value = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
        self.hidden = nn.Linear(width + features, width)
        self.head = nn.Linear(width, controls)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, features: Tensor, edges: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return (nodes, controls) and a scalar. ``edges`` is (2, edges): receivers, then senders."""
        nodes = self.embed(features).tanh()
        for layer in self.rounds:
            messages = nodes.index_select(0, edges[1]) * weight[:, None].to(nodes.dtype)
            heard = zeros_like(nodes).index_add(0, edges[0], messages)
            nodes = nodes + layer(cat([nodes, heard], dim=1)).tanh()
        # Rewards differ far more between designs than between actions, so they must not shape the trunk.
        value = self.value(nodes.detach().mean(dim=0))[0]
        return self.head(self.hidden(cat([nodes, features], dim=1)).tanh()), value
