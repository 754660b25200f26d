"""The networks that map a subject's inputs to outcomes. Each ends in a linear layer called ``head``."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.networks.taps import taps_of


class OutcomeMLP(nn.Module):
    """ReLU layers that start close to predicting zero, so that early stopping shrinks toward the median."""

    def __init__(self, inputs: int, outcomes: int, hidden_size: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden_size)
        self.hidden = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(layers - 1))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, outcomes)
        for parameter in (*self.first.parameters(), *self.head.parameters()):
            parameter.data.mul_(0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in (self.first, *self.hidden):
            inputs = self.dropout(F.relu(layer(inputs)))
        outcomes: Tensor = self.head(inputs)
        return outcomes

    @torch.no_grad()
    def balance(self) -> None:
        """Bring each last hidden unit's weights in and out within four times of each other; outputs stay.

        Adam takes steps of one size everywhere, so it trains badly after the search has grown the head.
        """
        last: Any = [self.first, *self.hidden][-1]
        into = torch.cat([last.weight, last.bias[:, None]], 1).norm(dim=1)
        # A power of two rounds nothing.
        factor = torch.exp2((self.head.weight.norm(dim=0) / into).log2().div(2).trunc().nan_to_num(0, 0, 0))
        last.weight *= factor[:, None]
        last.bias *= factor
        self.head.weight /= factor
        if taps := taps_of(self):
            taps.weight_at(self.get_parameter("tap_weight"), taps.head_site)[:, : len(factor)] /= factor


class OutcomeLSTM(nn.Module):
    """The thesis's stacked LSTM, initialised as Keras does. It reads any inputs, ``STEP`` at a time.

    The steps run backwards, so the leading components arrive last, next to the output.
    """

    STEP = 128

    def __init__(self, outcomes: int, hidden_size: int, layers: int, dropout: float) -> None:
        super().__init__()
        # One module per layer lets the search reuse the layers before a mutation.
        widths = [self.STEP] + [hidden_size] * (layers - 1)
        self.layers = nn.ModuleList(nn.LSTM(width, hidden_size, batch_first=True) for width in widths)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, outcomes)
        for name, parameter in self.named_parameters():
            if "weight_hh" in name:
                nn.init.orthogonal_(parameter)
            elif "weight" in name:
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.zeros_(parameter)
                if "bias_ih" in name:
                    parameter.data[hidden_size : 2 * hidden_size] = 1  # The forget gate starts open.

    def forward(self, inputs: Tensor) -> Tensor:
        padded = F.pad(inputs, (0, -inputs.shape[1] % self.STEP))
        steps = padded.unflatten(1, (-1, self.STEP)).flip(1)  # (subjects, steps, STEP)
        # Many CPUs have no LSTM kernel in half precision.
        with torch.autocast("cpu", enabled=False):
            for layer in self.layers:
                steps = self.dropout(layer(steps)[0])
        outcomes: Tensor = self.head(steps[:, -1])
        return outcomes
