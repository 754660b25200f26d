"""Proposing filters made from the target's own patches (Coates, Lee and Ng, 2011), where they do better.

A source trained on few or unlike images can have worse filters than the target's unlabelled patches give.
Each proposal's features are judged by leave-one-out kernel regression, which has a closed form, so that
every training sample serves as evidence.
"""

import math
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pstl_lightning.readout.ridge import Spectrum
from pstl_lightning.search.batches import Batch, grouped
from pstl_lightning.search.bypass import Bypass
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.search.head import Head
from pstl_lightning.search.head_replay import HeadReplays
from pstl_lightning.search.layers import Layer
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.randomness import generator
from pstl_lightning.search.readout.groups import known_groups
from pstl_lightning.search.readout.head_fitness import HeadFitness, Part
from pstl_lightning.search.readout.targets import find_targets
from pstl_lightning.search.sample_fitness import SampleFitness
from pstl_lightning.search.subspace.basis import REACH, smooth
from pstl_lightning.search.subspace.layer_selection import Selection
from pstl_lightning.search.subspace.parameterization import Span
from pstl_lightning.search.subspace.starts import Proposal, Start

_MOST_CONVOLUTIONS, _MOST_OUTPUTS, _MOST_FEATURES, _MOST_PATCH = 4, 256, 2**15, 2400
_LEAST_SAMPLES, _SAMPLES, _PATCHES = 20, 1000, 6000
_PENALTY = 0.3
_SURE = 1.0
"""Standard errors by which a proposal has to beat the trained layers. More would miss gains of 5 points."""


class PatchFilters(Start):
    """Rebuilds the last convolutions of a shallow network, and with them the dense layers that move."""

    def propose(self, problem: Problem, selection: Selection) -> Proposal:
        dense = [layer for layer in selection.moving if problem.parameters[layer.weight].ndim == 2]
        possible = dense and selection.traceable and not selection.objection
        return _propose(problem, selection.layers, dense) if possible else Proposal()


def _propose(problem: Problem, layers: list[Layer], dense: list[Layer]) -> Proposal:
    convolutions = [layer for layer in layers[: -len(dense)] if problem.parameters[layer.weight].ndim > 1]
    batches = next(grouped(problem.train, _SAMPLES))
    if not _is_shallow(problem, convolutions, dense) or sum(batch.size for batch in batches) < _LEAST_SAMPLES:
        return Proposal()
    targets = _responses(problem, dense[-1], batches)
    if targets is None:
        return Proposal()
    groups = known_groups(problem, [(batch.index, batch.size) for batch in batches])

    def errors(inputs: Tensor, layer: Layer) -> Tensor:
        return _cross_validated_errors(smooth(inputs, layer.grid), targets, groups)

    # What the trained dense layers know counts for the source too.
    trained = zip(_inputs(problem, dense, batches), dense, strict=True)
    kept = min((errors(*pair) for pair in trained), key=lambda found: float(found.mean()))
    trials = []
    for first in range(len(convolutions)):
        weights: dict[str, Tensor] = {}
        for layer in convolutions[first:]:
            with problem.trying(weights):
                weights |= _filters_from_patches(problem, layer, batches, layer is convolutions[0])
        with problem.trying(weights):
            trials.append((errors(_inputs(problem, dense[:1], batches)[0], dense[0]), first, weights))
    gains = problem.ranks.same(torch.stack([kept - errors for errors, _, _ in trials]))
    sureness = gains.mean(1) / (gains.std(1) / math.sqrt(len(kept)))
    best = int(torch.where(sureness > _SURE, gains.mean(1), -1).argmax())
    if not sureness[best] > _SURE:
        matched = (
            "Filters rebuilt from the target did about as well as the source's, so the source added little."
        )
        return Proposal(note=matched if gains[0].mean() > -0.02 * kept.mean() else None)

    _, first, weights = trials[best]
    for layer in dense:
        with problem.trying(weights):
            weights |= _redrawn(problem, layer, batches, 1.0 if layer is not dense[-1] else 0.1)
    weights = {name: problem.ranks.same(tensor) for name, tensor in weights.items()}
    owes = "nothing" if first == 0 else f"only {', '.join(layer.weight for layer in convolutions[:first])}"
    return Proposal(
        weights,
        f"The result owes {owes} to the source: filters rebuilt from the target had "
        f"{float(gains[best].mean() / kept.mean()):.0%} less leave-one-out error "
        f"({float(sureness[best]):.1f} standard errors), so the later layers were replaced.",
        [layer.weight for layer in layers if layer.weight in weights],
    )


def _inputs(problem: Problem, layers: list[Layer], batches: list[Batch]) -> list[Tensor]:
    """Return each layer's inputs for all of ``batches``, from one pass."""
    found: list[list[Tensor]] = [[] for _ in layers]
    with ExitStack() as stack:
        for layer, seen in zip(layers, found, strict=True):
            stack.enter_context(layer.watched(lambda given, _, seen=seen: seen.append(given.float().clone())))  # type: ignore[misc]
        for batch in batches:
            problem.fitness(batch)
    return [torch.cat(seen) for seen in found]


def _is_shallow(problem: Problem, convolutions: list[Layer], dense: list[Layer]) -> bool:
    """Patches make good filters for a few layers only, and every layer on the way must be searched."""
    every = [module for module in problem.network.modules() if isinstance(module, nn.Conv2d)]
    return (
        0 < len(convolutions) == len(every) <= _MOST_CONVOLUTIONS
        and all(isinstance(layer.module, nn.Conv2d) for layer in convolutions)
        and all(problem.parameters[layer.weight][0].numel() <= _MOST_PATCH for layer in convolutions)
        and all(isinstance(layer.module, nn.Linear) and len(layer.output_shape) == 2 for layer in dense)
        and problem.parameters[dense[0].weight].shape[1] <= _MOST_FEATURES
        and dense[-1].output_shape[1] <= _MOST_OUTPUTS
    )


def _responses(problem: Problem, layer: Layer, batches: list[Batch]) -> Tensor | None:
    """Return what the fitness asks of each sample, centred. For a classifier that is its label."""
    assert layer.module is not None
    head = Head(layer.module, layer.output_shape[1], layer.weight, layer.bias)
    replays = HeadReplays(problem, head, Bypass(problem, head), SampleFitness(problem))
    parts = []
    for batch in batches:
        replay = replays.record(batch)
        if [len(outputs) for outputs in replay.outputs] != [batch.size]:
            return None
        parts.append(Part(batch.size, batch.size, batch.size, replay.function))
    targets, _ = find_targets(HeadFitness(parts, head.outputs, problem.device, Ranks()), problem.seed)
    responses = targets.responses().nan_to_num(0, 0, 0)
    return responses - responses.mean(0)


def _cross_validated_errors(features: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """Return each sample's error when left out of a ridge regression with a ReLU layer's kernel."""
    features = features - features.mean(0)
    products = (features @ features.T).cpu()
    lengths = products.diag().sqrt().clamp_min(1e-12)
    lengths = lengths[:, None] * lengths
    cosines = (products / lengths).clamp(-1, 1)
    kernel = lengths * ((1 - cosines.square()).sqrt() + (math.pi - cosines.acos()) * cosines)
    kernel = (kernel / kernel.diag().mean()).nan_to_num(0, 0, 0)
    spectrum = Spectrum(features, groups, intercept=False, kernel=kernel)
    return spectrum.residuals(targets, torch.tensor([_PENALTY]))[0].square().sum(1)


def _filters_from_patches(
    problem: Problem, layer: Layer, batches: list[Batch], on_pixels: bool
) -> dict[str, Tensor]:
    random, old = generator(problem.seed, "patches", layer.label), problem.parameters[layer.weight]
    patches = layer.rows_of(problem, batches[::3], _PATCHES, random).nan_to_num(0, 0, 0)
    mean = patches.mean(0)
    patches = patches - mean
    contrasts = _contrast(patches)
    variances, axes = torch.linalg.eigh(contrasts.T @ contrasts / len(patches))
    variances = variances.clamp_min(0) + 0.1 * variances.mean() + 1e-20
    # Pooled features are less redundant than pixels, and whitening them fully amplifies noise.
    whitening = axes * variances ** (-0.5 if on_pixels else -0.25) @ axes.T
    whitened = contrasts @ whitening
    centres = F.normalize(torch.randn(len(old), len(mean), generator=random).to(patches))
    for _ in range(10):  # spherical k-means
        likeness, nearest = (whitened @ centres.T).max(1)
        centres = F.normalize(centres + (F.one_hot(nearest, len(old)) * likeness[:, None]).T @ whitened)
    filters = _contrast(centres @ whitening) * problem.parameters.masks.get(
        layer.weight, patches.new_ones(len(old), 1)
    ).flatten(1)
    # As strong as the old filters, which is what any normalisation after them expects.
    strength = float((patches @ old.flatten(1).float().T).std(0).mean()) or 1.0
    filters = filters * strength / (patches @ filters.T).std(0).clamp_min(1e-20)[:, None]
    return {layer.weight: filters.view(old.shape).to(old)} | (
        {layer.bias: (-filters @ mean).to(old)} if layer.bias else {}
    )


def _contrast(rows: Tensor) -> Tensor:
    """Take away most of each row's mean, which in a patch is brightness rather than shape."""
    return rows - 0.9 * rows.mean(1, keepdim=True)


def _redrawn(problem: Problem, layer: Layer, batches: list[Batch], spread: float) -> dict[str, Tensor]:
    """Return random weights along the directions of the layer's new inputs, with outputs of that spread."""
    span = Span.of(problem, layer, _inputs(problem, [layer], batches)[0], 300)
    coefficients = torch.randn(span.shape, generator=generator(problem.seed, "redraw", layer.label))
    coefficients[-1] = 0
    changes = span.change(coefficients.to(problem.device) * spread / REACH)
    return {name: change.to(problem.parameters[name]) for name, change in changes.items()}
