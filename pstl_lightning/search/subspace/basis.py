"""The directions in which a layer's inputs vary, which are the only ones in which its weights matter."""

import torch
from torch import Tensor

from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.sample_fitness import SampleFitness

REACH = 4.0
"""The typical length of an input's coordinates, and so how far a unit of each coefficient moves an output."""
_WHITENING = 0.25
"""Full whitening, at 1, gives rare directions the weight of common ones, and overfits."""
_BLUR = 1.0


def smooth(rows: Tensor, grid: tuple[int, ...] | None) -> Tensor:
    """Blur rows that are flattened feature maps, by a symmetric map: neighbours mean nearly the same."""
    if grid is None:
        return rows
    down, across = (_blur(size).to(rows) for size in grid[1:])
    return (down @ rows.reshape(-1, *grid) @ across).flatten(1)


def _blur(size: int) -> Tensor:
    places = torch.arange(size)
    kernel = torch.exp(-((places[:, None] - places) ** 2) / (2 * _BLUR**2))
    return kernel / kernel.sum(1).max()


def directions(
    rows: Tensor, grid: tuple[int, ...] | None, most: int, whiten: bool, random: torch.Generator
) -> Tensor:
    """Return the leading directions of ``rows`` as columns, by a randomised SVD (Halko et al. 2011)."""
    rows = rows.nan_to_num(0, 0, 0)
    smoothed = smooth(rows, grid)
    count, width = rows.shape
    sketch = torch.randn(count, min(most + 16, count, width), generator=random).to(rows)
    span = torch.linalg.qr(smoothed.T @ sketch).Q
    projected = smoothed @ span
    variances, turns = torch.linalg.eigh((projected.T @ projected).cpu().double())
    spreads, turns = variances.flip(0)[:most].clamp_min(0).sqrt(), turns.flip(1)[:, :most]
    if spreads[0] == 0:
        return rows.new_zeros(width, 1)
    # An eigenvector's sign is arbitrary, and must not depend on rounding.
    turns = turns * torch.sign(torch.linspace(1, 2, len(turns), dtype=turns.dtype) @ turns)
    # Directions in which nothing varies fade out, since rounding alone picks them.
    weights = (spreads + 0.01 * spreads[0]) ** (-_WHITENING * whiten) * (
        spreads / (1e-2 * spreads[0])
    ).clamp_max(1).square()
    basis = smooth((span @ (turns * weights).to(rows)).T, grid).T
    sample = rows[:: max(count // 512, 1)] @ basis
    return basis * (REACH / sample.square().sum(1).mean().sqrt().clamp_min(1e-20))


def measure_scales(problem: Problem, layer: Layer, is_last: bool) -> tuple[float, float]:
    """Return the change of a layer's outputs that counts as large, and the fitness that counts as one nat.

    Inside a network the first is the outputs' spread. At its end the outputs may be all but zero, so it is
    the noise that makes the fitness a tenth worse. That would overrate it where rows are not samples, as in
    a graph network: noise averages out over the rows, and a change of weights does not.

    The second is the samples' squared slope over the curvature, which is 1 for a calibrated cross-entropy
    and twice the variance for a squared error. It is 0 where it was not measured.
    """
    batch, fitness, outputs = problem.train.first, SampleFitness(problem), []
    with layer.watched(lambda _, output: outputs.append(layer.output_rows(output).float().clone())):
        before = float(fitness.exact(batch).mean())
    measured = float(outputs[0].std(0, correction=0).mean().nan_to_num(0, 0, 0))
    spread = measured or 1.0
    if not is_last or not abs(before) > 0 or (measured and layer.output_shape[0] != batch.size):
        return spread, 0.0
    noise = torch.randn(layer.output_shape, generator=generator(problem.seed, "unit")).to(problem.device)

    def shifted(size: float) -> Tensor:
        with layer.watched(lambda _, output: output + (size * noise).to(output)):
            return fitness.exact(batch).float()

    low, temperature = spread / 30, 0.0
    high = limit = 100 * max(spread, 1)
    for _ in range(5):
        middle = (low * high) ** 0.5
        up, down = shifted(middle), shifted(-middle)
        rise = float((up + down).mean()) / 2 - before
        low, high = (middle, high) if abs(rise) < 0.1 * abs(before) else (low, middle)
        if 0 < rise < abs(before):
            temperature = float((up - down).square().mean()) / (8 * rise)
    # A fitness that no noise makes worse, such as errors at chance level, tells nothing about units.
    return (spread, 0.0) if high == limit else (float((low * high) ** 0.5), temperature)
