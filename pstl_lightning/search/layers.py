"""The layers that a fitness runs, in the order in which it runs them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pstl_lightning.errors import InputError
from pstl_lightning.search.batches import Batch
from pstl_lightning.search.parameters import bias_of, layer_names
from pstl_lightning.search.problem import Problem
from pstl_lightning.search.replay.recorder import record
from pstl_lightning.search.replay.trace import map_arguments, returned_tensors

Plain = nn.Linear | nn.Conv1d | nn.Conv2d
Hook = Callable[[Tensor, Tensor], Tensor | None]
MOST_LAYERS = 8
"""How many layers can take steps together."""


@dataclass(frozen=True)
class Layer:
    """A searched tensor and what one forward pass showed of it."""

    weight: str
    bias: str | None
    """Its bias, if that is searched too."""
    module: Plain | None = None
    """Its module, if that is an ordinary linear or convolution layer and the tensor is used only once."""
    output_shape: tuple[int, ...] = ()
    grid: tuple[int, ...] | None = None
    """Channels, height and width, if its input is a flattened feature map."""

    @property
    def names(self) -> list[str]:
        """Its searched parameters."""
        return [self.weight, self.bias] if self.bias else [self.weight]

    @property
    def label(self) -> str:
        """Its name as it would be without ``torch.compile``, so that compiling changes no random number."""
        return self.weight.replace("_orig_mod.", "")

    @contextmanager
    def watched(self, hook: Hook) -> Iterator[None]:
        """Call ``hook`` with the module's input and output. What it returns replaces the output."""
        assert self.module is not None
        with _hooked(self.module, hook):
            yield

    def inputs(self, problem: Problem, batch: Batch) -> list[Tensor]:
        """Return what the module is given for a batch, each time that it runs. It may not run at all."""
        inputs: list[Tensor] = []
        with self.watched(lambda given, _: inputs.append(given.float().clone())):
            problem.fitness(batch)
        return inputs

    def _windows(self, inputs: Tensor) -> tuple[Tensor, int]:
        """Return a view as (samples, positions..., a filter's window...), and the window's first axis."""
        module = self.module
        if not isinstance(module, nn.Conv1d | nn.Conv2d):
            return inputs, inputs.ndim - 1
        windows = F.pad(inputs, [side for size in reversed(_padding(module)) for side in (size, size)])
        for axis, (size, gap, stride) in enumerate(
            zip(module.kernel_size, module.dilation, module.stride, strict=True)
        ):
            windows = windows.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return windows.movedim(1, inputs.ndim - 1), inputs.ndim - 1

    def input_rows(self, inputs: Tensor) -> Tensor:
        """Return the vectors that the filters meet: (samples x positions, weights per filter)."""
        windows, start = self._windows(inputs)
        return windows.reshape(-1, windows.shape[start:].numel()).float()

    def some_rows(self, inputs: Tensor, most: int, random: torch.Generator) -> Tensor:
        """Return up to ``most`` of :meth:`input_rows`, drawn at random."""
        windows, start = self._windows(inputs)
        places = windows.shape[:start]
        if places.numel() <= most:
            return self.input_rows(inputs)
        drawn = tuple(torch.randint(size, (most,), generator=random) for size in places)
        return windows[drawn].flatten(1).float()

    def rows_of(self, problem: Problem, batches: list[Batch], most: int, random: torch.Generator) -> Tensor:
        """Return up to about ``most`` input rows from all of ``batches``."""
        share = most / sum(batch.size for batch in batches)
        given = ((inputs, batch.size) for batch in batches for inputs in self.inputs(problem, batch))
        return torch.cat([self.some_rows(inputs, ceil(share * size), random) for inputs, size in given])

    def output_rows(self, outputs: Tensor) -> Tensor:
        """Return outputs in the order of :meth:`input_rows`: (samples x positions, filters)."""
        return (outputs if isinstance(self.module, nn.Linear) else outputs.movedim(1, -1)).flatten(0, -2)


def names_of(layers: list[Layer]) -> list[str]:
    """Return the searched parameters of some layers."""
    return [name for layer in layers for name in layer.names]


def too_many(names: list[str]) -> InputError:
    """Return the refusal of patterns that match more layers than can move together."""
    return InputError(
        f"parameters matches {len(names)} layers ({names[0]} to {names[-1]}), and Subspace moves up to "
        f"{MOST_LAYERS} together, or taps and their head. Match fewer; or use Subspace(layers=N) for "
        "the last N, or Greedy() for all. To draw on every layer, use add_taps and leave parameters out."
    )


def _hooked(module: nn.Module, hook: Hook) -> Any:
    return module.register_forward_hook(
        lambda _, args, kwargs, output: hook((*args, *kwargs.values())[0], output), with_kwargs=True
    )


def _padding(module: nn.Conv1d | nn.Conv2d) -> tuple[int, ...]:
    if not isinstance(module.padding, str):
        return module.padding
    spans = zip(module.dilation, module.kernel_size, strict=True)
    return tuple(step * (size - 1) // 2 * (module.padding == "same") for step, size in spans)


class _Uses(TorchFunctionMode):
    """Notes which tensors are used, and the shape of the latest feature map that was flattened."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self.used: list[str] = []
        self.grid: tuple[int, ...] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if returned_tensors(result):
            tensors: list[Tensor] = []
            map_arguments(tensors.append, Tensor, (args, kwargs))
            self.used += [self._names[id(tensor)] for tensor in tensors if id(tensor) in self._names]
            if tensors and tensors[0].ndim == 4 and isinstance(result, Tensor) and result.ndim == 2:
                self.grid = tuple(tensors[0].shape[1:]) if result.numel() == tensors[0].numel() else None
        return result


def find_layers(problem: Problem, batch: Batch) -> list[Layer]:
    """Return the searched layers that a batch's fitness uses, the output layer last."""
    names = {id(problem.parameters[name]): name for name in layer_names(problem.parameters)}
    if not names:
        raise InputError(
            "Only taps are left to search, and only Subspace's defaults move them. Unfreeze a layer."
        )
    biases = {
        name: bias_of(name) for name in names.values() if bias_of(name) in problem.parameters.keys() - {name}
    }
    uses, seen = _Uses(names), dict[str, tuple[Layer, Tensor, Tensor]]()

    def note(module: Plain, inputs: Tensor, outputs: Tensor) -> None:
        name, flat = names[id(module.weight)], uses.grid and inputs.shape[1:] == (prod(uses.grid),)
        layer = Layer(name, biases.get(name), module, tuple(outputs.shape), uses.grid if flat else None)
        seen[name], uses.grid = (layer, inputs[:1].clone(), outputs[:1].clone()), None

    searched = {name: problem.parameters[name] for name in names.values()}
    with ExitStack() as stack:
        for module in problem.network.modules():
            if isinstance(module, Plain) and id(module.weight) in names:
                stack.enter_context(_hooked(module, partial(note, module)))
        with uses:
            trace = record(problem.fitness, batch, searched)
    # Compiled code shows no use.
    order = list(dict.fromkeys(reversed(uses.used)))[::-1] or list(names.values())
    if trace.obstacle is None:
        # Layers may run after the output layer for something that is only logged, or not used at all.
        read = {slot for call in trace.before([trace.result]) for slot in call.inputs}
        while len(order) > 1 and trace.parameters[order[-1]] not in read:
            order.pop()
    return [
        seen[name][0]
        if name in seen and uses.used.count(name) == 1 and _is_ordinary(problem, *seen[name])
        else Layer(name, biases.get(name))
        for name in order
    ]


def _is_ordinary(problem: Problem, layer: Layer, inputs: Tensor, outputs: Tensor) -> bool:
    """Groups, other paddings and subclasses with arithmetic of their own all fail this."""
    assert layer.module is not None
    weight, bias = layer.module.weight, layer.module.bias
    if inputs.ndim < weight.ndim:
        return False
    rows, found = layer.input_rows(inputs), layer.output_rows(outputs).float()
    if rows.shape != (len(found), weight[0].numel()):
        return False
    weights = (weight * problem.parameters.masks.get(layer.weight, 1)).flatten(1).float()
    expected = F.linear(rows, weights, None if bias is None else bias.float())
    # Wide enough for half precision.
    return expected.shape == found.shape and bool((expected - found).norm() <= 0.03 * torch.norm(found))
