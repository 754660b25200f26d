"""Measuring a layer's natural scales, so that no default depends on the units of outputs or fitness."""

import torch
from torch import Tensor

from pstl_lightning.search.credit import SampleFitness
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator


def measure_units(problem: Problem, layer: Layer, is_last: bool) -> tuple[float, float]:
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
