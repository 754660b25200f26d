"""A linear probe: logistic regression on the inputs of a network's output layer."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.modules.supervised.calibration import fit_scale
from pstl_lightning.tasks.multiclass.metrics import METRICS, probabilities, selection_score

PENALTIES = (1.0, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
FOLDS = 4
ITERATIONS = 40
MAX_COPIES = 10
MAX_ROWS = 20_000


def probe(
    model: nn.Module, head: nn.Module, train: DataLoader[Any], metric: str, class_weights: Tensor | None
) -> float:
    """Fit ``head``, the output layer of ``model``, on up to ten augmented copies of the training data.

    Return the factor that would calibrate its outputs.
    """
    dataset: Any = train.dataset
    augmented = getattr(dataset, "augmentation", None) is not None
    copies = min(max(MAX_ROWS // len(dataset), 1), MAX_COPIES) if augmented else 1
    in_order = DataLoader(dataset, train.batch_size, collate_fn=train.collate_fn)
    was_training = model.training
    model.eval()
    with torch.inference_mode(False):
        features = []
        for copy in tracked(range(copies), "The probe, reading copies"):
            if augmented:
                dataset.set_epoch(copy)
            inputs, labels = head_inputs(model, head, in_order)
            features.append(inputs)
        model.train(was_training)
        weight, bias = (head.get_parameter(name).detach() for name in ("weight", "bias"))
        given = weight.flatten(1).float(), bias.float()
        fitted, offset, held_out = fit_head(torch.stack(features), labels, *given, metric, class_weights)
        weight.copy_(fitted.view_as(weight))
        bias.copy_(offset)
    return fit_scale(held_out, labels)


@torch.no_grad()
def head_inputs(model: nn.Module, head: nn.Module, batches: Iterable[list[Tensor]]) -> tuple[Tensor, Tensor]:
    """Return what ``head`` reads for each image, (images, features), and the labels."""
    device = next(head.parameters()).device
    seen: list[tuple[Tensor, Tensor]] = []
    features, labels = [], []
    with head.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        for images, targets in tracked(batches, "The probe, reading images"):
            logits = model(images.to(device))
            inputs, output = seen.pop()
            if output.numel() != logits.numel() or not torch.equal(output.flatten(1), logits):
                raise InputError(
                    "linear_probe and lp_ft need a backbone that ends in one linear layer. Choose another "
                    "backbone, or leave these methods out."
                )
            features.append(inputs.flatten(1).float())
            labels.append(targets.to(device))
    return torch.cat(features), torch.cat(labels)


def fit_head(
    features: Tensor, labels: Tensor, weight: Tensor, bias: Tensor, metric: str, class_weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a head's weight and bias for ``features``, and each image's logits from a fit without it.

    ``features`` are (copies, images, features), and the first copy is unaugmented. The head is a fitted
    multiple of the given one plus a penalised change, so it keeps what the source knew where that helps.
    The penalty is chosen by cross-validation over images, all copies of an image staying in one fold.
    """
    mean = features.mean((0, 1))
    spread = (features - mean).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - mean) / spread
    prior = F.linear(features, weight, bias)
    prior_spread = prior.std(-1).mean().clamp_min(1e-12)
    prior = prior / prior_spread

    fold = torch.empty_like(labels)
    fold[labels.argsort(stable=True)] = torch.arange(len(labels), device=labels.device) % FOLDS
    paths = [
        (_path(inputs[:, fold != k], prior[:, fold != k], labels[fold != k], class_weights), fold == k)
        for k in fold.unique()
    ]
    errors: list[float] = []
    held_out: list[Tensor] = []
    while len(errors) < len(PENALTIES) and (len(errors) < 3 or min(errors[-2:]) == min(errors)):
        logits, error = torch.empty_like(prior[0]), 0.0
        for path, held in paths:
            change, offset, trust = next(path)
            logits[held] = F.linear(inputs[0, held], change, offset) + trust * prior[0, held]
            error += float((logits[held].softmax(1) - F.one_hot(labels[held], len(weight))).square().sum())
        # The Brier score is a steadier guide to accuracy than accuracy itself, but not to the others.
        if metric != "accuracy" and len(weight) > 1:
            value = METRICS[metric](probabilities(logits), labels.cpu()).double()
            error = -float(selection_score(value, torch.tensor(error / len(labels)), len(labels)))
        errors.append(error)
        held_out.append(logits)

    final, best = _path(inputs, prior, labels, class_weights), errors.index(min(errors))
    change, offset, trust = [next(final) for _ in range(best + 1)][-1]
    trust, change = trust / prior_spread, change / spread
    return trust * weight + change, trust * bias + offset - change @ mean, held_out[best]


def _path(
    inputs: Tensor, prior: Tensor, labels: Tensor, class_weights: Tensor | None
) -> Iterator[list[Tensor]]:
    """Yield the fit at each penalty, from the strongest down, each starting from the last."""
    targets = labels.repeat(len(inputs))
    inputs, prior = inputs.flatten(0, 1), prior.flatten(0, 1)
    classes, weights = prior.shape[1], None if class_weights is None else class_weights.to(inputs)
    shapes = [(classes, inputs.shape[1]), (classes,), ()]
    change, offset, trust = fitted = [inputs.new_zeros(shape, requires_grad=True) for shape in shapes]
    for penalty in PENALTIES:
        optimizer = torch.optim.LBFGS(
            fitted, max_iter=ITERATIONS, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
        )

        def objective(optimizer: torch.optim.Optimizer = optimizer, penalty: float = penalty) -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(F.linear(inputs, change, offset) + trust * prior, targets, weights)
            # The slight pull on the other two keeps them finite when the classes separate.
            loss = loss + penalty / 2 * change.square().sum() + 1e-4 * (offset.square().sum() + trust**2)
            loss.backward()
            return loss

        optimizer.step(objective)
        yield [tensor.detach().clone() for tensor in fitted]
