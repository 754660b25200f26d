"""A linear probe: the search's own readout, on the inputs of the network's output layer alone."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pstl_lightning.errors import InputError
from pstl_lightning.messages import tracked
from pstl_lightning.modules.supervised.scoring import outputs_of
from pstl_lightning.networks.heads import scale_outputs
from pstl_lightning.networks.taps.extraction import Extractor
from pstl_lightning.readout import Features, Fit, fit_readout
from pstl_lightning.readout.metric_shift import best_shift
from pstl_lightning.tasks.task import Answers, Task

_MOST_COPIES, _MOST_ROWS = 10, 20_000


class Examples(NamedTuple):
    """What a pass over some samples showed, with a row for each, on the CPU."""

    inputs: Tensor
    outputs: Tensor
    """Both are the head's."""
    targets: Tensor


def probe(model: nn.Module, network: nn.Module, head: str, train: DataLoader[Any], task: Task) -> Fit:
    """Fit the layer ``head`` of the ``model``'s ``network``, on up to ten augmented copies of the data."""
    dataset: Any = train.dataset
    is_augmented = getattr(dataset, "augmentation", None) is not None
    copies = min(max(_MOST_ROWS // len(dataset), 1), _MOST_COPIES) if is_augmented else 1
    in_order = DataLoader(dataset, train.batch_size, collate_fn=train.collate_fn)
    layer = network.get_submodule(head)
    passes = []
    with torch.inference_mode(False), torch.no_grad():
        for copy in tracked(range(copies), "The probe, reading copies"):
            if is_augmented:
                dataset.set_epoch(copy)
            passes.append(read_examples(model, layer, in_order, task))
        groups = getattr(dataset, "sample_groups", range(len(dataset)))
        features = Features.of(
            torch.cat([own.inputs for own in passes]),
            torch.tensor(groups).unique(return_inverse=True)[1],
            torch.cat([own.outputs for own in passes]),
        )
        fit = fit_head(features, passes[0].targets, task)
        if fit.method != "default":
            task.decide(Answers(fit.cross_validated, passes[0].targets, task.names))
        weight, bias = (layer.get_parameter(name) for name in ("weight", "bias"))
        scale_outputs(network, [f"{head}.weight", f"{head}.bias"], fit.trust)
        weight.add_(fit.weight.T.reshape(weight.shape).to(weight))
        bias.add_(fit.bias.to(bias))
    return fit


def fit_head(features: Features, targets: Tensor, task: Task) -> Fit:
    """Return the best readout. It is shifted for the task's metric, as the search's is."""
    wanted = task.readout_targets(targets)
    if wanted is None:
        raise InputError("linear_probe and lp_ft need one label for each sample. Leave these methods out.")
    fit = fit_readout(features, wanted.on_cpu(), overwrite=True).best
    if (metric := task.followed_metric()) is None:
        return fit

    def gains(shifts: Tensor, half: int | None = None) -> Tensor:
        rows = slice(None) if half is None else slice(half, None, 2)
        return torch.stack(
            [metric(fit.cross_validated[rows] + shift, targets[rows]) for shift in shifts]
        ).double()

    shift, before, after = best_shift(fit.cross_validated, gains)
    return fit.transformed(1, shift) if after > before else fit


@torch.no_grad()
def read_examples(model: nn.Module, head: nn.Module, batches: Iterable[list[Any]], task: Task) -> Examples:
    """Run ``model`` in eval mode. Its outputs must be what the ``task`` makes of those of ``head``."""
    device = next(head.parameters()).device
    extractor = Extractor(head)
    of_head: list[Tensor] = []
    parts = []
    was_training = model.training
    with head.register_forward_hook(lambda _, __, output: of_head.append(output)):
        for inputs, targets in tracked(batches, "The probe, reading samples"):
            with extractor.reading() as reading:
                outputs = outputs_of(model.eval(), move_data_to_device(inputs, device))
            given = of_head.pop().flatten(1)
            if not task(given).equal(outputs):
                raise InputError(
                    "linear_probe and lp_ft need a backbone that ends in one linear layer. Choose another "
                    "backbone, or leave these methods out."
                )
            parts.append((reading.features[extractor.head_site].cpu(), given.float().cpu(), targets))
    model.train(was_training)
    return Examples(*map(torch.cat, zip(*parts, strict=True)))
