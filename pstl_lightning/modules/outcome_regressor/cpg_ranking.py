"""The CpGs behind each outcome: how far its prediction moves when one CpG rises by its usual spread."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from pstl_lightning.datamodules.health.encoders import Components, Singles
from pstl_lightning.datamodules.health.preparation import Doubles, Scales
from pstl_lightning.figures import save_picture, shortened
from pstl_lightning.files import write_csv

RANKED = 100
DRAWN = 5
MOST_OUTCOMES_DRAWN = 60
SUBJECTS = 64
"""The training subjects over whom the slopes are averaged."""


def cpg_effects(model: nn.Module, subjects: Tensor, components: Components, gain: float) -> Iterator[Singles]:
    """Yield, per outcome, each CpG's mean slope times its standard deviation, in the outcome's units."""
    # cuDNN has no backward pass for an LSTM in eval mode.
    with torch.inference_mode(False), torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        inputs = subjects[:SUBJECTS].clone().requires_grad_()
        means = model(inputs).mean(0)
        slopes = torch.stack(
            [torch.autograd.grad(mean, inputs, retain_graph=True)[0].sum(0) for mean in means]
        )
    for some in slopes.float().cpu().split(64):
        yield from components.per_cpg(gain * some.numpy())


def write_ranking(effects: Iterator[Singles], cpgs: list[str], scales: Scales, folder: Path) -> None:
    """Write each outcome's top CpGs to ``cpg_ranking.csv``, and the first few to ``cpg_ranking.png``."""
    count = min(RANKED, len(cpgs))
    names = []
    values = []
    for effect in effects:
        top = np.argpartition(-np.abs(effect), count - 1)[:count]
        top = top[np.argsort(-np.abs(effect[top]), kind="stable")]
        names.append([cpgs[at] for at in top])
        values.append(effect[top])
    table: dict[str, list[object]] = {
        "outcome": [name for name in scales.names for _ in range(count)],
        "rank": [*range(1, count + 1)] * len(names),
        "cpg": [name for row in names for name in row],
        "effect": [float(f"{value:.5g}") for row in values for value in row],
    }
    write_csv(folder / "cpg_ranking.csv", table)
    shares = (np.stack(values) / scales.span[:, None])[:MOST_OUTCOMES_DRAWN, :DRAWN]
    _draw(100 * shares, names, scales.names, folder / "cpg_ranking.png")


def _draw(shares: Doubles, cpgs: list[list[str]], outcomes: list[str], path: Path) -> None:
    rows, columns = shares.shape
    height = max(3.0, 1.1 + 0.19 * rows)
    figure = Figure(figsize=(9, height))
    axes = figure.add_axes((0.22, 0.55 / height, 0.64, 1 - 0.95 / height))
    largest = float(np.abs(shares).max()) or 1.0
    shading = axes.imshow(shares, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto")
    key = figure.add_axes((0.88, 1 - 2.4 / height, 0.02, 2.0 / height))
    figure.colorbar(shading, cax=key).set_label("% of the outcome's range\nper SD of the CpG", fontsize=8)
    for (row, column), share in np.ndenumerate(shares):
        colour = "white" if abs(share) > 0.6 * largest else "black"
        name = shortened(cpgs[row][column], 18)
        axes.text(column, row, name, ha="center", va="center", color=colour, size=8, parse_math=False)
    axes.set_yticks(range(rows), [shortened(name) for name in outcomes[:rows]], fontsize=8, parse_math=False)
    axes.set_xticks(range(columns), [str(rank + 1) for rank in range(columns)])
    which = "each outcome" if rows == len(outcomes) else f"the first {rows} of {len(outcomes)} outcomes"
    axes.set(xlabel="rank", title=f"CpGs that most move the prediction of {which}")
    save_picture(figure, path)
